{% import "depthwise_tile.cl" as depthwise %}
{{ depthwise }}
// A work-item computes LINES_EACH lines of the output, TILE_PIXELS pixels by one vector of channels at a time.
KERNEL void conv_depthwise(PARAMETERS) {
  APPLY_OFFSETS
  const int first_line = get_global_id(0) * LINES_EACH;
  const int end_line = min(first_line + LINES_EACH, BATCH * OUT_D * OUT_H);

  for (int index = first_line; index < end_line; index++) {
    const int oh = index % OUT_H, od = index / OUT_H % OUT_D, n = index / OUT_H / OUT_D;
    for (int ow = 0; ow < OUT_W; ow += TILE_PIXELS)
      for (int c = 0; c < WIDTH; c += LANES) {
{{ depthwise.depthwise_tile() }}
        EACH_PIXEL if (ow + p < OUT_W) STORE(sum[p], n, od, oh, ow + p, c)
      }
  }
}
