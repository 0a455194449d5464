{% from "axes.cl" import indices, offset, unravel %}
{% include "local_reduction.cl" %}
{% set outer = range(kept - 1) %}
#define COMBINE(a, b) ({{ combine }})
typedef {{ "vec" if along_kept else "RESULT_TYPE" }} value;

// A reduction for GPUs. REDUCTION_ITEMS work-items share out the elements of one result, or of one vector of results.
// The second dimension numbers the PARTS of a long reduction, each of which has work-items and a result of its own.
KERNEL void reduce_teams(PARAMETERS) {
  APPLY_OFFSETS
  __local value partials[LARGEST_GROUP];
  const int item = get_local_id(0), member = item / APART % REDUCTION_ITEMS, part = get_global_id(1);
  const int wanted = get_group_id(0) * (get_local_size(0) / REDUCTION_ITEMS) + item / (APART * REDUCTION_ITEMS) * APART + item % APART;
  const int slot = min(wanted, SLOTS - 1), row = slot / COLUMNS, column = slot % COLUMNS * LANES;
  {{ unravel("row", outer) }}

  value total = NEUTRAL;
  for (uint position = part * REDUCTION_ITEMS + member; position < COUNT; position += REDUCTION_ITEMS * PARTS) {
    {{ unravel("position", range(kept, rank)) }}
    const int start = {{ offset("x", outer) }} + {{ offset("x", range(kept, rank)) }};
{% if along_kept %}
    const value next = LOAD(x, x + start, 1, column);
{% else %}
    const value next = READ(x, start + column * x_{{ kept - 1 }});
{% endif %}
    total = COMBINE(total, next);
  }
  COMBINE_ACROSS_ITEMS(partials, total, COMBINE)
  if (member == 0 && wanted < SLOTS) STORE(total, part, {{ indices(outer) }}column)
}
