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
    for (int ow = first_pixel; ow < end_pixel; ow += TILE_PIXELS)
      for (int c = first_channel; c < end_channel; c += LANES) {
{{ depthwise.depthwise_tile() }}
        EACH_PIXEL if (ow + p < OUT_W) STORE(sum[p], n, od, oh, ow + p, c)
      }
  }
}
