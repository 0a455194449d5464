{% include "pool_window.cl" %}

{% macro pool_pixel(taps, scale) %}
      for (int c = first_channel; c < end_channel; c += LANES) {
        vec pooled = {{ "-INFINITY" if kind.startswith("max") else "REAL(0.0)" }};
        int position = -1;
        vec tap = -REAL(1.0);
        vec squares = REAL(0.0);  // NaN if any value is, which is cheaper than a test of each
        for (int kd = {{ taps("D") }}; kd++)
          for (int kh = {{ taps("H") }}; kh++)
            for (int kw = {{ taps("W") }}; kw++) {
              const int id = start_D + kd * DILATION_D, ih = start_H + kh * DILATION_H, iw = start_W + kw * DILATION_W;
              const int pixel = n * x_n + id * x_d + ih * x_h + iw * x_w;
              const vec value = {{ "READ(x, pixel + c * x_c)" if lanes == 1 else "LOAD(x, x + pixel, x_c, c)" }};
  {% if kind == "max" %}
              pooled = value > pooled ? value : pooled;
              squares += value * value;
  {% elif kind == "max_tap" %}
              tap = value > pooled || value != value || tap < REAL(0.0) ? (vec)((kd * TAPS_H + kh) * TAPS_W + kw) : tap;
              pooled = value > pooled || value != value ? value : pooled;
  {% elif kind == "max_position" %}
              if (value > pooled || value != value || position < 0)
                pooled = value, position = id * POSITION_D + ih * POSITION_H + iw * POSITION_W;
  {% else %}
              pooled += value;
  {% endif %}
            }
  {% if kind == "max" %}
        pooled = squares != squares ? squares : pooled;
  {% endif %}
        STORE({{ "position" if kind == "max_position" else "tap" if kind == "max_tap" else "pooled * " ~ scale }}, n, od, oh, ow, c)
      }
{% endmacro %}
{% macro all_taps(axis) %}0; k{{ axis | lower }} < TAPS_{{ axis }}{% endmacro %}
{% macro inner_taps(axis) %}first_{{ axis }}; k{{ axis | lower }} < end_{{ axis }}{% endmacro %}
// Pooling over windows. A work-item computes SPAN channels of PIXELS_EACH pixels in each of LINES_EACH lines.
KERNEL void pool(PARAMETERS) {
  APPLY_OFFSETS
  const int first_channel = get_global_id(0) * SPAN, end_channel = min(first_channel + SPAN, WIDTH);
  const int first_pixel = get_global_id(1) * PIXELS_EACH, end_pixel = min(first_pixel + PIXELS_EACH, OUT_W);
  const int first_line = get_global_id(2) * LINES_EACH, end_line = min(first_line + LINES_EACH, BATCH * OUT_D * OUT_H);

  for (int line = first_line; line < end_line; line++) {
    const int oh = line % OUT_H, od = line / OUT_H % OUT_D, n = line / OUT_H / OUT_D;
    WINDOW(D, od)
    WINDOW(H, oh)
    for (int ow = first_pixel; ow < end_pixel; ow++) {
      WINDOW(W, ow)
      if (IS_WHOLE(D) & IS_WHOLE(H) & IS_WHOLE(W)) {  // with fixed bounds, the loops unroll
{{ pool_pixel(all_taps, "(REAL(1.0) / (TAPS_D * TAPS_H * TAPS_W))" if kind.startswith("average") else "REAL(1.0)") }}
      } else {
{{ pool_pixel(inner_taps, "(REAL(1.0) / max(COUNTED(D) * COUNTED(H) * COUNTED(W), 1))") }}
      }
    }
  }
}
