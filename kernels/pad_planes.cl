// Copies an image into one plane for each channel, with zeros around. A work-item writes LINES_EACH lines.
KERNEL void pad_planes(PARAMETERS) {
  APPLY_OFFSETS
  const int first_line = get_global_id(0) * LINES_EACH, end_line = min(first_line + LINES_EACH, LINES);
  for (int line = first_line; line < end_line; line++) {
    const int ih = line % HEIGHT - PAD_H, c = line / HEIGHT % INPUTS, n = line / HEIGHT / INPUTS;
    __global float* padded = y + line * PITCH;
    for (int i = 0; i < PITCH; i += LANES) store_vector((vec)(0.0f), padded + i);
    if ((uint)ih >= IN_H) continue;
    const int start = n * x_n + c * x_c + ih * x_h - PAD_W * x_w;
    const int end = min(PAD_W + IN_W, PITCH);
    int i = max(PAD_W, 0);
    for (; i + LANES <= end; i += LANES) store_vector(x_load(x + (start + i * x_w), x_w, LANES), padded + i);
    for (; i < end; i++) padded[i] = READ(x, start + i * x_w);
  }
}
