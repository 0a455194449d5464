{% include "pool_window.cl" %}

// Goes through the windows oAXIS that have a tap at the input's `index`.
#define EACH_WINDOW(AXIS, index) \
  for (int o##AXIS = max((index) + PAD_##AXIS - (TAPS_##AXIS - 1) * DILATION_##AXIS + STRIDE_##AXIS - 1, 0) / STRIDE_##AXIS; \
       o##AXIS <= min(((index) + PAD_##AXIS) / STRIDE_##AXIS, OUT_##AXIS - 1); o##AXIS++) \
    if (REACH(AXIS, index) % DILATION_##AXIS == 0)
#define REACH(AXIS, index) ((index) + PAD_##AXIS - o##AXIS * STRIDE_##AXIS)

// A work-item gathers the gradient of SPAN channels of PIXELS_EACH input pixels in each of LINES_EACH lines.
KERNEL void pool_gradient(PARAMETERS) {
  APPLY_OFFSETS
  const int first_channel = get_global_id(0) * SPAN, end_channel = min(first_channel + SPAN, WIDTH);
  const int first_pixel = get_global_id(1) * PIXELS_EACH, end_pixel = min(first_pixel + PIXELS_EACH, IN_W);
  const int first_line = get_global_id(2) * LINES_EACH, end_line = min(first_line + LINES_EACH, BATCH * IN_D * IN_H);

  for (int line = first_line; line < end_line; line++) {
    const int ih = line % IN_H, id = line / IN_H % IN_D, n = line / IN_H / IN_D;
    for (int iw = first_pixel; iw < end_pixel; iw++)
      for (int c = first_channel; c < end_channel; c += LANES) {
        vec total = 0.0f;
        EACH_WINDOW(D, id) EACH_WINDOW(H, ih) EACH_WINDOW(W, iw) {
          const vec gradient = LOAD(dy, dy + (n * dy_n + oD * dy_d + oH * dy_h + oW * dy_w), dy_c, c);
{% if kind == "max" %}
          const float own = (REACH(D, id) / DILATION_D * TAPS_H + REACH(H, ih) / DILATION_H) * TAPS_W + REACH(W, iw) / DILATION_W;
          const vec winner = LOAD(taps, taps + (n * taps_n + oD * taps_d + oH * taps_h + oW * taps_w), 1, c);
          total += winner == own ? gradient : (vec)(0.0f);
{% else %}
          WINDOW(D, oD) WINDOW(H, oH) WINDOW(W, oW)
          total += gradient * (1.0f / max(COUNTED(D) * COUNTED(H) * COUNTED(W), 1));
{% endif %}
        }
        STORE(total, n, id, ih, iw, c)
      }
  }
}
