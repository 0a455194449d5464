// Sums a and a * b over the rows, for each channel, after subtracting their centers.
// A work-item takes SPAN channels of ROWS_EACH rows. It sums BLOCK rows at a time, which keeps a CPU's reads in order
// and the rounding errors small.
KERNEL void channel_sums(PARAMETERS) {
  APPLY_OFFSETS
  const int first_channel = get_global_id(0) * SPAN, end_channel = min(first_channel + SPAN, WIDTH);
  const int part = get_global_id(1), first = part * ROWS_EACH, end = min(first + ROWS_EACH, ROWS);
  if (part >= PARTS) return;
  sums += part * sums_part;
  for (int start = first; start == first || start < end; start += BLOCK)
    for (int c = first_channel; c < end_channel; c += LANES) {
      const vec a_middle = LOAD(a_center, a_center, a_center_c, c), b_middle = LOAD(b_center, b_center, b_center_c, c);
      vec total = 0.0f, products = 0.0f;
      for (int row = start; row < min(start + BLOCK, end); row++) {
        const vec value = LOAD(a, a + row * a_row, a_c, c) - a_middle;
        total += value;
        products += value * (LOAD(b, b + row * b_row, b_c, c) - b_middle);
      }
      if (start > first) total += LOAD(sums, sums, 1, c), products += LOAD(sums, sums + sums_second, 1, c);
      STORE_AT(sums, total, sums, c);
      STORE_AT(sums, products, sums + sums_second, c);
    }
}
