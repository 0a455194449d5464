// A convolution of any shape and element type. A work-item computes one element of the output.
KERNEL void conv_plain(PARAMETERS) {
  APPLY_OFFSETS
  const int channel = get_global_id(0), pixel = get_global_id(1);
  const int ow = pixel % OUT_W, oh = pixel / OUT_W % OUT_H;
  const int od = pixel / OUT_W / OUT_H % OUT_D, n = pixel / OUT_W / OUT_H / OUT_D;
  if (channel >= CHANNELS || n >= BATCH) return;
  x += n * x_n + channel / GROUP_OUTPUTS * GROUP_INPUTS * x_c;
  w += channel * w_o;

  RESULT_TYPE sum = 0;
  for (int kd = 0; kd < TAPS_D; kd++)
    for (int kh = 0; kh < TAPS_H; kh++)
      for (int kw = 0; kw < TAPS_W; kw++) {
        const int id = od * STRIDE_D + kd * DILATION_D - PAD_D;
        const int ih = oh * STRIDE_H + kh * DILATION_H - PAD_H;
        const int iw = ow * STRIDE_W + kw * DILATION_W - PAD_W;
        if (id < 0 || id >= IN_D || ih < 0 || ih >= IN_H || iw < 0 || iw >= IN_W) continue;
        const int input = id * x_d + ih * x_h + iw * x_w, tap = kd * w_d + kh * w_h + kw * w_w;
        for (int c = 0; c < GROUP_INPUTS; c++) sum += (READ(x, input + c * x_c){{ " - ZERO" if integers }}) * READ(w, tap + c * w_c);
      }
  STORE(sum, n, od, oh, ow, channel)
}
