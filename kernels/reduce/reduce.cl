{% from "axes.cl" import indices, offset, unravel %}
{% set outer, last = range(kept - 1), rank - 1 %}
#define COMBINE(a, b) ({{ combine }})
#define STEP {{ "LANES" if along_kept else 1 }}
// Partial results of this many elements keep rounding errors from piling up in a long sum.
#define BLOCK 1024
typedef {{ "vec" if along_kept else "RESULT_TYPE" }} value;

// A reduction over any axes. A work-item computes COLUMNS_EACH results, or vectors of them, in one row of the output.
// Each result combines RUNS runs along the last axis.
KERNEL void reduce(PARAMETERS) {
  APPLY_OFFSETS
  const int first = get_global_id(0) * COLUMNS_EACH * STEP, end = min(first + COLUMNS_EACH * STEP, WIDTH);
  const int row = get_global_id(1);
  if (row >= ROWS) return;
  {{ unravel("row", outer) }}

  for (int column = first; column < end; column += STEP) {
    value total = NEUTRAL;
    for (int run = 0; run < RUNS; run++) {
      {{ unravel("run", range(kept, last)) }}
      const int start = {{ offset("x", outer) }} + {{ offset("x", range(kept, last)) }};
      for (int k = 0; k < EXTENT_{{ last }};) {
        const int block_end = k + min(BLOCK, EXTENT_{{ last }} - k);
        value partial = NEUTRAL;
{% if along_reduced %}
        vec partials = NEUTRAL;
        for (; k + LANES <= block_end; k += LANES) {
          const vec next = x_load(x + (start + column * x_{{ kept - 1 }} + k), 1, LANES);
          partials = COMBINE(partials, next);
        }
        real lane[LANES];
        store_vector(partials, lane);
        EACH(i, LANES) partial = COMBINE(partial, lane[i]);
{% endif %}
        for (; k < block_end; k++) {
{% if along_kept %}
          const value next = LOAD(x, x + start + k * x_{{ last }}, 1, column);
{% else %}
          const value next = READ(x, start + column * x_{{ kept - 1 }} + k * x_{{ last }});
{% endif %}
          partial = COMBINE(partial, next);
        }
        total = COMBINE(total, partial);
      }
    }
    STORE(total, {{ indices(outer) }}column)
  }
}
