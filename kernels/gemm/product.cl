{% from "axes.cl" import indices, unravel %}
// How the GPU family's products address their operands and store their results. K is counted in vec4s, each of which
// holds four lanes of one tap. The third dimension of a launch numbers the products, and the SPLIT_K parts of each.
#define COMPONENT(q, i) (i == 0 ? q.x : i == 1 ? q.y : i == 2 ? q.z : q.w)

{% if in_runs %}
// Products are summed in runs of at most RUN_VEC4S, in the operands' type. Each run's sum is then added to a wider one.
{% if half %}
typedef vec sum_vec;
#define INPUTS(values) convert_half4(values)
#define WEIGHTS(values) convert_half4(values)
#define WIDER(run) convert_vec(run)
{% else %}
typedef ivec sum_vec;
#define INPUTS(values) ((values) - (float)ZERO)
#define WEIGHTS(values) (values)
#define WIDER(run) convert_ivec(run)
{% endif %}
#define BEGIN_RUN operand_vec run[TILE_ROWS][TILE_VECTORS]; EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) run[r][v] = 0;
#define END_RUN EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) sum[r][v] += WIDER(run[r][v]);
{% else %}
typedef operand_vec sum_vec;
#define INPUTS(values) (values)
#define WEIGHTS(values) (values)
#define RUN_VEC4S K_VEC4S
#define BEGIN_RUN
#define END_RUN
#define run sum  // all of K is one run
{% endif %}

// A row of a, or a tap: its offset in memory, and in the image.
typedef struct { int offset, d, h, w; } Place;

// Rows past the end repeat the last. If a is transposed, its rows are K, and the kernel checks them.
#define CLAMPED(index) {{ "(index)" if transposed else "min(index, ROWS - 1)" }}
{% if windowed %}
// a is an image. Its rows are the windows, which are never written out.
#define FIND_ROW(row, index) { \
  const int pixel = CLAMPED(index), line = pixel / OUT_W, plane = line / OUT_H; \
  row.d = plane % OUT_D * STRIDE_D - PAD_D, row.h = line % OUT_H * STRIDE_H - PAD_H, row.w = pixel % OUT_W * STRIDE_W - PAD_W; \
  row.offset = plane / OUT_D * a_n + row.d * a_d + row.h * a_h + row.w * a_w; }
#define TAP_OF(q) ((q) / TAP_VEC4S)
#define FIND_TAP(tap, index) { \
  tap.d = index / (TAPS_W * TAPS_H) % TAPS_D * DILATION_D; \
  tap.h = index / TAPS_W % TAPS_H * DILATION_H, tap.w = index % TAPS_W * DILATION_W; \
  tap.offset = tap.d * a_d + tap.h * a_h + tap.w * a_w; }
#define IS_INSIDE(row, tap) ((uint)(row.d + tap.d) < IN_D & (uint)(row.h + tap.h) < IN_H & (uint)(row.w + tap.w) < IN_W)
{% else %}
#define FIND_ROW(row, index) { row.offset = CLAMPED(index) * a_row; }
#define TAP_OF(q) 0
#define FIND_TAP(tap, index) { tap.offset = 0; }
#define IS_INSIDE(row, tap) true
{% endif %}

#define LOAD_A(row, tap, channel) \
  (IS_INSIDE(row, tap) ? INPUTS(LOAD_OF(a, a + (row.offset + tap.offset), a_k, channel, INPUT_WIDTH, INPUT_TAIL)) : (operand_vec)(PADDING))
{% if packed %}
// Weights are padded to whole vec4s. Columns past the end repeat the last, and are never stored.
#define LOAD_B(k, column) WEIGHTS(b_load(b + ((k) * b_k + min(column, (WIDTH - 1) & ~3)), 1, 4))
{% else %}
#define LOAD_B(k, column) ((k) < K_LENGTH && (column) < WIDTH ? LOAD(b, b + (k) * b_k, b_column, column) : (vec)(0.0f))
{% endif %}

{% macro enter_product() -%}
  const int split = get_global_id(2) % SPLIT_K, product = get_global_id(2) / SPLIT_K;
  const int outer = product / INNER, inner = product % INNER;
  const int first_vec4 = split * VEC4S_EACH, end_vec4 = min(first_vec4 + VEC4S_EACH, K_VEC4S);
  a += outer * a_outer + inner * a_inner;
  b += outer * b_outer + inner * b_inner;
{%- endmacro %}

{# Undoes the scaling of half weights. A run that has overflowed makes the host repeat all in float32 arithmetic. #}
{% macro finish_sums() -%}
{% if half %}
  vec all_sums = 0.0f;
  EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) all_sums += sum[r][v], sum[r][v] *= READ(scale, 0);
  if (!all(isfinite(all_sums))) REPORT_MIXING;
{% endif %}
{%- endmacro %}

{# Stores sum[r][v], given the row of r and the column of v. The loops are written out, since a compiler may leave
   them rolled around a long epilogue, and the sums would then live in private memory. #}
{% macro store_tile(row, column) -%}
{% for r in range(dict(defines).TILE_ROWS) %}
  {
    const int r = {{ r }}, row = {{ row }};
    if (row < ROWS) {
      {{ unravel("row", row_axes) }}
  {% for v in range(dict(defines).TILE_VECTORS) %}
      {
        const int v = {{ v }};
    {% if dot %}
        if (split == 0) sum[r][v] += START(inner * TOTALS_EACH + min({{ column }}, (WIDTH - 1) & ~3));
    {% endif %}
        STORE(sum[r][v], split, outer, inner, {{ indices(row_axes) }}{{ column }})
      }
  {% endfor %}
    }
  }
{% endfor %}
{%- endmacro %}
