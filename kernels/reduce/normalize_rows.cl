{% from "axes.cl" import each_row, indices, offset, unravel %}
#define ADD(a, b) ((a) + (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
{% if teams %}
{% include "team.cl" %}
#define EACH_VECTOR for (int c = member * LANES; c < width; c += TEAM * LANES)
#define OVER_TEAM(variable, COMBINE) TEAM_COMBINE(partials, variable, COMBINE)
{% else %}
#define EACH_VECTOR for (int c = 0; c < WIDTH; c += LANES)
#define OVER_TEAM(variable, COMBINE)
{% endif %}
// Declares `name` as the combination of all lanes of the row's vectors.
#define OVER_ROW(name, vector, COMBINE) \
  float name; \
  { \
    float lane[LANES]; \
    store_vector(vector, lane); \
    name = lane[0]; \
    EACH(i, LANES - 1) name = COMBINE(lane[i + 1], name); \
  } \
  OVER_TEAM(name, COMBINE)

{% if lanes == 1 %}
#define VALUE READ(x, start + c * x_column)
#define IN_ROW(value, otherwise) (value)
{% else %}
#define VALUE LOAD(x, x + start, 1, c)
// Lanes past the end of the row take the neutral value.
#define IN_ROW(value, otherwise) (LANE_NUMBERS < WIDTH - c ? (value) : (vec)(otherwise))
{% endif %}

// A work-item normalizes ROWS_EACH rows, or a team one row. Each is read three times, the last two from cache.
KERNEL void normalize_rows(PARAMETERS) {
  APPLY_OFFSETS
{% if teams %}
  __local float partials[LARGEST_GROUP];
  {
    const int row = get_global_id(0) / TEAM, member = get_global_id(0) % TEAM;
    const int width = row < ROWS ? WIDTH : 0;  // a team past the end still has to reach the barriers
    {{ unravel("row", outer) }}
    const int start = {{ offset("x", outer) }};
{% else %}
  {{ each_row(outer) }}
{% endif %}
    vec sums = 0.0f;
{% if kind in ("softmax", "log_softmax") %}
    vec peaks = -INFINITY;
    EACH_VECTOR {
      const vec value = IN_ROW(VALUE, -INFINITY);
      peaks = LARGER(value, peaks);
    }
    OVER_ROW(peak, peaks, LARGER)
  {% if kind == "softmax" %}
    EACH_VECTOR sums += IN_ROW(activation_exp(VALUE - peak), 0.0f);
    OVER_ROW(sum, sums, ADD)
    const float scale = 1.0f / sum;
    EACH_VECTOR STORE(activation_exp(VALUE - peak) * scale, {{ indices(outer) }}c)
  {% else %}
    // The peak's own 1 is kept apart, or it would swallow a small rest.
    vec ties = 0.0f;
    EACH_VECTOR {
      const vec value = IN_ROW(VALUE, -INFINITY);
      sums += value == peak ? (vec)(0.0f) : activation_exp(value - peak);
      ties += value == peak ? (vec)(1.0f) : (vec)(0.0f);
    }
    OVER_ROW(rest, sums, ADD)
    OVER_ROW(tied, ties, ADD)
    const float shift = log1p(rest + (tied - 1.0f)) + (peak - peak);  // NaN if the peak is infinite
    EACH_VECTOR STORE(VALUE - peak - shift, {{ indices(outer) }}c)
  {% endif %}
{% else %}
  {% if kind == "layer" %}
    EACH_VECTOR sums += VALUE;
    OVER_ROW(sum, sums, ADD)
    const float mean = sum / WIDTH;
  {% else %}
    const float mean = 0.0f;
  {% endif %}
    vec squares = 0.0f;
    EACH_VECTOR {
      const vec deviation = IN_ROW(VALUE - mean, 0.0f);
      squares += deviation * deviation;
    }
    OVER_ROW(spread, squares, ADD)
  {% if kind == "mean_square" %}
    EACH_VECTOR STORE((vec)(spread / WIDTH), {{ indices(outer) }}c)
  {% else %}
    const float scale = 1.0f / sqrt(spread / WIDTH + EPSILON);
    EACH_VECTOR STORE((VALUE - mean) * scale, {{ indices(outer) }}c)
  {% endif %}
{% endif %}
  }
}
