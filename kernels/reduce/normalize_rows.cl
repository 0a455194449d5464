{% from "axes.cl" import each_row, indices, offset, unravel %}
#define ADD(a, b) ((a) + (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
{% if cooperative %}
{% include "local_reduction.cl" %}
#define EACH_VECTOR for (int c = member * LANES; c < width; c += REDUCTION_ITEMS * LANES)
#define OVER_ITEMS(variable, COMBINE) COMBINE_ACROSS_ITEMS(partials, variable, COMBINE)
{% else %}
#define EACH_VECTOR for (int c = 0; c < WIDTH; c += LANES)
#define OVER_ITEMS(variable, COMBINE)
{% endif %}
// Declares `name` as the combination of all lanes of the row's vectors.
#define OVER_ROW(name, vector, COMBINE) \
  real name; \
  { \
    const vec last{{ lanes }} = vector; \
{% for size in (8, 4, 2, 1) if size < lanes %}
    const float{{ size if size > 1 }} last{{ size }} = COMBINE(last{{ 2 * size }}.hi, last{{ 2 * size }}.lo); \
{% endfor %}
    name = last1; \
  } \
  OVER_ITEMS(name, COMBINE)

{% if lanes == 1 %}
#define VALUE READ(x, start + c * x_column)
#define IN_ROW(value, otherwise) (value)
{% else %}
#define VALUE LOAD(x, x + start, 1, c)
// Lanes past the end of the row take the neutral value.
#define IN_ROW(value, otherwise) (LANE_NUMBERS < WIDTH - c ? (value) : (vec)(otherwise))
{% endif %}

// Softmax, and layer and RMS normalization. A work-item normalizes ROWS_EACH rows, or REDUCTION_ITEMS work-items share
// one row. A row is read up to three times, and only the first read misses the cache.
KERNEL void normalize_rows(PARAMETERS) {
  APPLY_OFFSETS
{% if cooperative %}
  __local real partials[LARGEST_GROUP];
  {
    const int row = get_global_id(0) / REDUCTION_ITEMS, member = get_global_id(0) % REDUCTION_ITEMS;
    const int width = row < ROWS ? WIDTH : 0;  // work-items past the last row must still reach the barriers
    {{ unravel("row", outer) }}
    const int start = {{ offset("x", outer) }};
{% else %}
  {{ each_row(outer) }}
{% endif %}
    vec sums = REAL(0.0);
{% if kind in ("softmax", "log_softmax") %}
    vec peaks = -INFINITY;
    EACH_VECTOR {
      const vec value = IN_ROW(VALUE, -INFINITY);
      peaks = LARGER(value, peaks);
    }
    OVER_ROW(peak, peaks, LARGER)
  {% if kind == "softmax" %}
    EACH_VECTOR sums += IN_ROW(activation_exp(VALUE - peak), REAL(0.0));
    OVER_ROW(sum, sums, ADD)
    const real scale = REAL(1.0) / sum;
    EACH_VECTOR STORE(activation_exp(VALUE - peak) * scale, {{ indices(outer) }}c)
  {% else %}
    // The peak's own 1 is kept apart, or it would swallow a small rest.
    vec ties = REAL(0.0);
    EACH_VECTOR {
      const vec value = IN_ROW(VALUE, -INFINITY);
      sums += value == peak ? (vec)(REAL(0.0)) : activation_exp(value - peak);
      ties += value == peak ? (vec)(REAL(1.0)) : (vec)(REAL(0.0));
    }
    OVER_ROW(rest, sums, ADD)
    OVER_ROW(tied, ties, ADD)
    const real shift = log1p(rest + (tied - REAL(1.0))) + (peak - peak);  // NaN if the peak is infinite
    EACH_VECTOR STORE(VALUE - peak - shift, {{ indices(outer) }}c)
  {% endif %}
{% else %}
  {% if kind == "layer" %}
    EACH_VECTOR sums += VALUE;
    OVER_ROW(sum, sums, ADD)
    const real mean = sum / WIDTH;
  {% else %}
    const real mean = REAL(0.0);
  {% endif %}
    vec squares = REAL(0.0);
    EACH_VECTOR {
      const vec deviation = IN_ROW(VALUE - mean, REAL(0.0));
      squares += deviation * deviation;
    }
    OVER_ROW(spread, squares, ADD)
  {% if kind == "mean_square" %}
    EACH_VECTOR STORE((vec)(spread / WIDTH), {{ indices(outer) }}c)
  {% else %}
    const real scale = REAL(1.0) / sqrt(spread / WIDTH + EPSILON);
    EACH_VECTOR STORE((VALUE - mean) * scale, {{ indices(outer) }}c)
  {% endif %}
{% endif %}
  }
}
