#define EACH_PIXEL _Pragma("unroll") for (int p = 0; p < TILE_PIXELS; p++)

// A work-item computes LINES_EACH lines of the output, TILE_PIXELS pixels by one vector of channels at a time.
// Once unrolled, neighbouring pixels share their loads.
KERNEL void conv_depthwise(PARAMETERS) {
  APPLY_OFFSETS
  const int first_line = get_global_id(0) * LINES_EACH;
  const int end_line = min(first_line + LINES_EACH, BATCH * OUT_D * OUT_H);

  for (int line = first_line; line < end_line; line++) {
    const int oh = line % OUT_H, od = line / OUT_H % OUT_D, n = line / OUT_H / OUT_D;
    for (int ow = 0; ow < OUT_W; ow += TILE_PIXELS)
      for (int c = 0; c < WIDTH; c += LANES) {
        vec sum[TILE_PIXELS];
        EACH_PIXEL sum[p] = 0.0f;
        for (int kd = 0; kd < TAPS_D; kd++)
          #pragma nounroll
          for (int kh = 0; kh < TAPS_H; kh++) {
            const int id = od * STRIDE_D + kd * DILATION_D - PAD_D, ih = oh * STRIDE_H + kh * DILATION_H - PAD_H;
            if ((uint)id >= IN_D || (uint)ih >= IN_H) continue;
            __global const float* pixels = x + (n * x_n + id * x_d + ih * x_h);
            __global const float* weights = w + (c * TAPS_D * TAPS_H + (kd * TAPS_H + kh) * LANES) * TAPS_W;
            const int left = ow * STRIDE_W - PAD_W;
            #pragma unroll
            for (int kw = 0; kw < TAPS_W; kw++) {
              const vec weight = load_vector(weights + kw * LANES);
              EACH_PIXEL {
                // Loading from a clamped column keeps the loop free of branches.
                const int iw = left + (p * STRIDE_W + kw * DILATION_W);
                const bool inside = (uint)iw < IN_W;
                const vec input = LOAD(pixels + (inside ? iw : 0) * x_w, 1, c);
                sum[p] += (inside ? input : (vec)(0.0f)) * weight;
              }
            }
          }
        EACH_PIXEL if (ow + p < OUT_W) STORE(sum[p], n, od, oh, ow + p, c)
      }
  }
}
