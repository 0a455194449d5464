// How many taps from `start` lie before `limit`.
#define TAPS_BEFORE(limit, start, AXIS) \
  clamp(((limit) - (start) + DILATION_##AXIS - 1) / DILATION_##AXIS, 0, TAPS_##AXIS)

// The window of output `index` starts at start_AXIS. Its taps first_AXIS to end_AXIS are inside the image.
#define WINDOW(AXIS, index) \
  const int start_##AXIS = (index) * STRIDE_##AXIS - PAD_##AXIS; \
  const int first_##AXIS = TAPS_BEFORE(0, start_##AXIS, AXIS), end_##AXIS = TAPS_BEFORE(IN_##AXIS, start_##AXIS, AXIS);

{% if kind == "average_with_padding" %}
#define COUNTED(AXIS) TAPS_BEFORE(IN_##AXIS + PAD_AFTER_##AXIS, start_##AXIS, AXIS)
{% elif kind == "average" %}
#define COUNTED(AXIS) (end_##AXIS - first_##AXIS)
{% else %}
#define COUNTED(AXIS) 1
{% endif %}

// A work-item computes SPAN channels of PIXELS_EACH pixels in one line.
KERNEL void pool(PARAMETERS) {
  APPLY_OFFSETS
  const int first_channel = get_global_id(0) * SPAN, end_channel = min(first_channel + SPAN, WIDTH);
  const int first_pixel = get_global_id(1) * PIXELS_EACH, end_pixel = min(first_pixel + PIXELS_EACH, OUT_W);
  const int line = get_global_id(2), oh = line % OUT_H, od = line / OUT_H % OUT_D, n = line / OUT_H / OUT_D;
  if (n >= BATCH) return;
  WINDOW(D, od)
  WINDOW(H, oh)

  for (int ow = first_pixel; ow < end_pixel; ow++) {
    WINDOW(W, ow)
    const float scale = 1.0f / (COUNTED(D) * COUNTED(H) * COUNTED(W));
    for (int c = first_channel; c < end_channel; c += LANES) {
      vec pooled = {{ "-INFINITY" if kind.startswith("max") else "0.0f" }};
      int position = -1;
      for (int kd = first_D; kd < end_D; kd++)
        for (int kh = first_H; kh < end_H; kh++)
          for (int kw = first_W; kw < end_W; kw++) {
            const int pixel = n * x_n + (start_D + kd * DILATION_D) * x_d + (start_H + kh * DILATION_H) * x_h
                            + (start_W + kw * DILATION_W) * x_w;
            const vec value = {{ "READ(x, pixel + c * x_c)" if lanes == 1 else "LOAD(x + pixel, x_c, c)" }};
{% if kind == "max" %}
            pooled = value > pooled || value != value ? value : pooled;
{% elif kind == "max_position" %}
            if (value > pooled || value != value || position < 0) {
              pooled = value;
              position = (start_D + kd * DILATION_D) * POSITION_D + (start_H + kh * DILATION_H) * POSITION_H
                       + (start_W + kw * DILATION_W) * POSITION_W;
            }
{% else %}
            pooled += value;
{% endif %}
          }
      STORE({{ "position" if kind == "max_position" else "pooled * scale" }}, n, od, oh, ow, c)
    }
  }
}
