{% import "depthwise_tile.cl" as depthwise with context %}
{{ depthwise }}
// Depthwise convolution. A work-item computes SPAN channels of PIXELS_EACH pixels in each of LINES_EACH lines,
// TILE_PIXELS pixels by one vector of channels at a time.
KERNEL void conv_depthwise(PARAMETERS) {
  APPLY_OFFSETS
  const int first_channel = get_global_id(0) * SPAN, end_channel = min(first_channel + SPAN, WIDTH);
  const int first_pixel = get_global_id(1) * PIXELS_EACH, end_pixel = min(first_pixel + PIXELS_EACH, OUT_W);
  const int first_line = get_global_id(2) * LINES_EACH, end_line = min(first_line + LINES_EACH, BATCH * OUT_D * OUT_H);

  for (int index = first_line; index < end_line; index++) {
    const int oh = index % OUT_H, od = index / OUT_H % OUT_D, n = index / OUT_H / OUT_D;
{% call depthwise.filter_line("first_channel", "end_channel", "first_pixel", "end_pixel") %}
    STORE_LANES(lane_count, sum[p], n, od, oh, ow + p, c)
{% endcall %}
  }
}
