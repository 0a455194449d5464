// Gathers each block of x's pixels into the channels of one pixel of y, with zeros for the padding.
// A work-item writes LINES_EACH lines of y.
KERNEL void space_to_depth(PARAMETERS) {
  APPLY_OFFSETS
  const int first_line = get_global_id(0) * LINES_EACH, end_line = min(first_line + LINES_EACH, BATCH * BLOCKS_H);
  for (int line = first_line; line < end_line; line++)
    for (int i = 0; i < STRIDE_H; i++) {
      const int n = line / BLOCKS_H, ih = line % BLOCKS_H * STRIDE_H + i - PAD_H;
      __global float* to = y + (n * y_n + line % BLOCKS_H * y_h + i * STRIDE_W * CHANNELS);
      for (int block = 0, iw = -PAD_W; block < BLOCKS_W; block++, to += y_w)
        for (int j = 0; j < STRIDE_W; j++, iw++)
          if ((uint)ih < IN_H & (uint)iw < IN_W)
            for (int c = 0; c < CHANNELS; c++) to[j * CHANNELS + c] = READ(x, n * x_n + ih * x_h + iw * x_w + c * x_c);
          else
            for (int c = 0; c < CHANNELS; c++) to[j * CHANNELS + c] = 0.0f;
    }
}
