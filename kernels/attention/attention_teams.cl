{% from "axes.cl" import indices, offset, unravel %}
{% include "local_reduction.cl" %}
#define EACH_ROW EACH(r, TILE_ROWS)
#define ROW(r) min(first_row + (r), ROWS - 1)  // rows past the end repeat the last
#define HEAD_VEC4S ((HEAD_SIZE + 3) / 4)
#define CHANNELS_OF(x, start, d) {{ "convert_half4" if half }}(LOAD_OF(x, x + (start), 1, (d) * 4, HEAD_SIZE, HEAD_TAIL))
#define ADD(a, b) ((a) + (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define FINITE(peak) ((peak) == -INFINITY ? 0.0f : (peak))
{% set place = indices(heads) ~ "ROW(r) / QUERIES, ROW(r) % QUERIES" %}

{# Declares score[r] for the key t. #}
{% macro scores() -%}
      float score[TILE_ROWS];
      EACH_ROW score[r] = 0.0f;
      // Unrolled, this loop has all its queries hoisted into registers, which then spill.
      #pragma nounroll
{% if half %}
      for (int start = 0; start < HEAD_VEC4S; start += RUN_VEC4S) {
        half4 run[TILE_ROWS];
        EACH_ROW run[r] = 0;
        #pragma nounroll
        for (int d = start; d < min(start + RUN_VEC4S, HEAD_VEC4S); d++) {
          const half4 key = CHANNELS_OF(k, t * k_key, d);
          EACH_ROW run[r] += key * queries[r][d];
        }
        EACH_ROW score[r] += dot(convert_float4(run[r]), (vec)(1.0f));
      }
      EACH_ROW if (!isfinite(score[r])) REPORT_MIXING;
{% else %}
      for (int d = 0; d < HEAD_VEC4S; d++) {
        const vec key = CHANNELS_OF(k, t * k_key, d);
        EACH_ROW score[r] += dot(key, queries[r][d]);
      }
{% endif %}
      EACH_ROW FINISH_SCORES(score[r], {{ place }}, t)
{%- endmacro %}

// Attention for GPUs. A work-group takes TILE_ROWS rows of one head, and its work-items share out the keys. They
// compute each score twice: first for the softmax's maximum and sum, and then for the weights. The weights pass through
// local memory, and each work-item sums COLUMNS_EACH columns of the values.
KERNEL __attribute__((reqd_work_group_size(REDUCTION_ITEMS, 1, 1))) void attention_teams(PARAMETERS) {
  APPLY_OFFSETS
  __local operand_vec queries[TILE_ROWS][HEAD_VEC4S];
  __local float weights[TILE_ROWS][REDUCTION_ITEMS], partials[REDUCTION_ITEMS];
  const int member = get_local_id(0), head = get_group_id(0) / TILES, first_row = get_group_id(0) % TILES * TILE_ROWS;
  {{ unravel("head", heads) }}
  q += {{ offset("q", heads) }}, k += {{ offset("k", heads) }}, v += {{ offset("v", heads) }};
  for (int i = member; i < TILE_ROWS * HEAD_VEC4S; i += REDUCTION_ITEMS) {
    const int row = ROW(i / HEAD_VEC4S), start = row / QUERIES * q_member + row % QUERIES * q_row;
    queries[i / HEAD_VEC4S][i % HEAD_VEC4S] = CHANNELS_OF(q, start, i % HEAD_VEC4S);
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  float peak[TILE_ROWS], total[TILE_ROWS], sum[TILE_ROWS][COLUMNS_EACH];
  EACH_ROW peak[r] = -INFINITY, total[r] = 0.0f;
  for (int t = member; t < KEYS; t += REDUCTION_ITEMS) {
      {{ scores() }}
      EACH_ROW {
        const float higher = LARGER(score[r], peak[r]);
        total[r] = total[r] * exp(peak[r] - FINITE(higher)) + exp(score[r] - FINITE(higher));
        peak[r] = higher;
      }
  }
  EACH_ROW {
    const float own = peak[r];
    COMBINE_ACROSS_ITEMS(partials, peak[r], LARGER)
    total[r] *= exp(own - peak[r]);
    COMBINE_ACROSS_ITEMS(partials, total[r], ADD)
    EACH(c, COLUMNS_EACH) sum[r][c] = 0.0f;
  }

  for (int first_key = 0; first_key < KEYS; first_key += REDUCTION_ITEMS) {
    {
      const int t = min(first_key + member, KEYS - 1);
      {{ scores() }}
      EACH_ROW {
        float weight = exp(score[r] - peak[r]) / total[r];
        FINISH_WEIGHTS(weight, {{ place }}, t)
        weights[r][member] = weight;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < min(REDUCTION_ITEMS, KEYS - first_key); i++)
      EACH(c, COLUMNS_EACH) {
        const float value = READ(v, (first_key + i) * v_key + min(member + c * REDUCTION_ITEMS, WIDTH - 1));
        EACH_ROW sum[r][c] += weights[r][i] * value;
      }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  EACH_ROW EACH(c, COLUMNS_EACH)
    if (first_row + r < ROWS && member + c * REDUCTION_ITEMS < WIDTH) STORE(sum[r][c], {{ place }}, member + c * REDUCTION_ITEMS)
}
