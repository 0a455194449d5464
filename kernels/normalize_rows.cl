{% from "axes.cl" import each_row, indices %}
#define EACH_VECTOR for (int c = 0; c < WIDTH; c += LANES)
{% if lanes == 1 %}
#define VALUE READ(x, start + c * x_column)
#define IN_ROW(value, otherwise) (value)
{% else %}
#define VALUE LOAD(x + start, 1, c)
// Lanes past the end of the row take the neutral value.
#define IN_ROW(value, otherwise) ((int{{ lanes }})({{ range(lanes) | join(", ") }}) < WIDTH - c ? (value) : (vec)(otherwise))
{% endif %}

INLINE float lane_sum(const vec value) {
  float lane[LANES], sum = 0.0f;
  store_vector(value, lane);
  for (int i = 0; i < LANES; i++) sum += lane[i];
  return sum;
}

INLINE float lane_max(const vec value) {
  float lane[LANES], most = -INFINITY;
  store_vector(value, lane);
  for (int i = 0; i < LANES; i++) most = lane[i] > most ? lane[i] : most;
  return most;
}

// A work-item normalizes ROWS_EACH rows. Each is read three times, the last two from cache.
KERNEL void normalize_rows(PARAMETERS) {
  APPLY_OFFSETS
  {{ each_row(outer) }}
    vec sums = 0.0f;
{% if kind in ("softmax", "log_softmax") %}
    vec peaks = -INFINITY;
    EACH_VECTOR {
      const vec value = IN_ROW(VALUE, -INFINITY);
      peaks = value > peaks ? value : peaks;
    }
    const float peak = lane_max(peaks);
  {% if kind == "softmax" %}
    EACH_VECTOR sums += IN_ROW(exp(VALUE - peak), 0.0f);
    const float scale = 1.0f / lane_sum(sums);
    EACH_VECTOR STORE(exp(VALUE - peak) * scale, {{ indices(outer) }}c)
  {% else %}
    // The peak's own 1 is kept apart, or it would swallow a small rest.
    vec ties = 0.0f;
    EACH_VECTOR {
      const vec value = IN_ROW(VALUE, -INFINITY);
      sums += value == peak ? (vec)(0.0f) : exp(value - peak);
      ties += value == peak ? (vec)(1.0f) : (vec)(0.0f);
    }
    const float shift = log1p(lane_sum(sums) + (lane_sum(ties) - 1.0f));
    EACH_VECTOR STORE(VALUE - peak - shift, {{ indices(outer) }}c)
  {% endif %}
{% else %}
  {% if kind == "layer" %}
    EACH_VECTOR sums += VALUE;
  {% endif %}
    const float mean = lane_sum(sums) / WIDTH;
    vec squares = 0.0f;
    EACH_VECTOR {
      const vec deviation = IN_ROW(VALUE - mean, 0.0f);
      squares += deviation * deviation;
    }
    const float scale = 1.0f / sqrt(lane_sum(squares) / WIDTH + EPSILON);
    EACH_VECTOR STORE((VALUE - mean) * scale, {{ indices(outer) }}c)
{% endif %}
  }
}
