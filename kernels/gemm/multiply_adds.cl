// Measures the peak of arithmetic. A work-item runs CHAINS independent chains of multiply-adds in its registers,
// which are enough to hide their latency.
KERNEL void multiply_adds(PARAMETERS) {
  APPLY_OFFSETS
  const int item = get_global_id(0);
  if (item >= ITEMS) return;
  const vec factor = (vec)(1.0f - 1.0f / ROUNDS), addend = (vec)(item);
  vec chain[CHAINS];
  EACH(i, CHAINS) chain[i] = y_load(y + item * LANES, 1, LANES) + i;
  for (int iteration = 0; iteration < ROUNDS; iteration++)
    EACH(link, STEPS) EACH(i, CHAINS) chain[i] = chain[i] * factor + addend;
  EACH(i, CHAINS - 1) chain[0] += chain[i + 1];
  y_store(chain[0], y + item * LANES, 1, LANES);
}
