// A work-item finds the least and the greatest of 0 and SPAN values. The last launch has one, which turns them
// into a scale and a zero point.
KERNEL void quantization_range(PARAMETERS) {
  APPLY_OFFSETS
  const int part = get_global_id(0), end = min((part + 1) * SPAN, WIDTH);
  if (part >= PARTS) return;
  vec lows[4], highs[4];  // several, so that no step waits for the one before
  EACH(i, 4) lows[i] = highs[i] = 0.0f;
  for (int at = part * SPAN; at < end; at += 4 * LANES)
    EACH(i, 4) if (at + i * LANES < end) {
      const vec value = LOAD(x, x, 1, at + i * LANES);
      lows[i] = value < lows[i] ? value : lows[i], highs[i] = value > highs[i] ? value : highs[i];
    }
  float lanes[2 * LANES], low = 0.0f, high = 0.0f;
  store_vector(fmin(fmin(lows[0], lows[1]), fmin(lows[2], lows[3])), lanes);
  store_vector(fmax(fmax(highs[0], highs[1]), fmax(highs[2], highs[3])), lanes + LANES);
  EACH(i, LANES) low = min(low, lanes[i]), high = max(high, lanes[LANES + i]);
{% if store %}
  const float scale = high == low ? 1.0f : QUOTIENT(high - low, 255.0f);
  WRITE(zero, 0, convert_uchar_sat_rte(QUOTIENT(-low, scale)));
  STORE(scale)
{% else %}
  extremes[2 * part] = low, extremes[2 * part + 1] = high;
{% endif %}
}
