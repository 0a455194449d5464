{% include "register_tile.cl" %}
// x holds padded planes. A work-item computes LINES_EACH lines of the output. A tile is pixels of one line,
// so all its inputs lie at fixed distances from one pointer, and nothing is checked in the loop.
KERNEL void conv_stem(PARAMETERS) {
  APPLY_OFFSETS
  const int first_line = get_global_id(0) * LINES_EACH, end_line = min(first_line + LINES_EACH, BATCH * OUT_H);
  for (int line = first_line; line < end_line; line++) {
    const int n = line / OUT_H, oh = line % OUT_H;
    for (int channel = 0; channel < WIDTH; channel += PANEL)
      for (int ow = 0; ow < OUT_W; ow += TILE_ROWS) {
        vec sum[TILE_ROWS][TILE_VECTORS];
        EACH_ROW EACH_VECTOR sum[r][v] = 0.0f;
        __global const w_type* weights = w + channel * (INPUTS * TAPS_H * TAPS_W);
        #pragma nounroll
        for (int c = 0; c < INPUTS; c++)
          #pragma nounroll
          for (int kh = 0; kh < TAPS_H; kh++) {
            __global const float* pixels = x + (n * x_n + c * x_c + (oh * STRIDE_H + kh * DILATION_H) * x_h + ow * STRIDE_W);
            #pragma nounroll
            for (int kw = 0; kw < TAPS_W; kw++, pixels += DILATION_W, weights += PANEL)
              STEP(sum, pixels[r * STRIDE_W], weights)
          }
        EACH_ROW if (ow + r < OUT_W)
          EACH_VECTOR STORE(sum[r][v], n, 0, oh, ow + r, channel + v * LANES)
      }
  }
}
