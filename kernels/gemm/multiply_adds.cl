// Independent chains of multiply-adds, as many as hide their latency. They never leave the registers.
KERNEL void multiply_adds(PARAMETERS) {
  APPLY_OFFSETS
  const int item = get_global_id(0);
  if (item >= ITEMS) return;
  const vec factor = (vec)(1.0f - 1.0f / ROUNDS), addend = (vec)(item);
  vec chain[CHAINS];
  EACH(i, CHAINS) chain[i] = y_load(y + item * LANES, 1, LANES) + i;
  for (int turn = 0; turn < ROUNDS; turn++)
    EACH(link, STEPS) EACH(i, CHAINS) chain[i] = chain[i] * factor + addend;
  EACH(i, CHAINS - 1) chain[0] += chain[i + 1];
  y_store(chain[0], y + item * LANES, 1, LANES);
}
