// The gradient of a depthwise convolution's weights. A work-item takes SPAN channels in LINES_EACH lines of the
// output's gradient, and adds each line's sums to those of its part. Vectors run along the channels.
KERNEL void weight_gradient_depthwise(PARAMETERS) {
  APPLY_OFFSETS
  const int first_channel = get_global_id(0) * SPAN, end_channel = min(first_channel + SPAN, WIDTH);
  const int part = get_global_id(1), first = part * LINES_EACH;
  if (part >= PARTS) return;
  sums += part * sums_part;
  for (int tap = 0; tap < TAPS_D * TAPS_H * TAPS_W; tap++)
    for (int c = first_channel; c < end_channel; c += LANES) STORE_AT(sums, (vec)(0.0f), sums + tap * WIDTH, c);

  for (int line = first; line < min(first + LINES_EACH, LINES); line++) {
    const int oh = line % OUT_H, od = line / OUT_H % OUT_D, n = line / OUT_H / OUT_D;
    __global const dy_type* gradients = dy + (n * dy_n + od * dy_d + oh * dy_h);
    for (int taps = 0; taps < TAPS_D * TAPS_H; taps++) {
      const int id = od * STRIDE_D - PAD_D + taps / TAPS_H * DILATION_D;
      const int ih = oh * STRIDE_H - PAD_H + taps % TAPS_H * DILATION_H;
      if ((uint)id >= IN_D || (uint)ih >= IN_H) continue;
      __global const x_type* inputs = x + (n * x_n + id * x_d + ih * x_h);
      for (int c = first_channel; c < end_channel; c += LANES) {
        vec sum[TAPS_W];
        EACH(k, TAPS_W) sum[k] = 0.0f;
        for (int ow = 0; ow < OUT_W; ow++) {
          const vec gradient = LOAD(dy, gradients + ow * dy_w, 1, c);
          EACH(k, TAPS_W) {
            const int iw = ow * STRIDE_W - PAD_W + k * DILATION_W;
            if ((uint)iw < IN_W) sum[k] += gradient * LOAD(x, inputs + iw * x_w, 1, c);
          }
        }
        EACH(k, TAPS_W) {
          __global float* total = sums + (taps * TAPS_W + k) * WIDTH;
          STORE_AT(sums, sum[k] + LOAD(sums, total, 1, c), total, c);
        }
      }
    }
  }
}
