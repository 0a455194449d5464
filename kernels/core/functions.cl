// What the elementwise expressions call.
{% set code = store.lines | map(attribute="code") | join if store else "" %}
#define UNIT_CLAMP(v) ((v) < 0.0f ? 0.0f : (v) > 1.0f ? 1.0f : (v))
#define FLOORED(remainder, divisor) \
  (remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder)
#define FLOORED_FMOD(a, b) (fmod(a, b) == 0.0f ? copysign(a - a, b) : FLOORED(fmod(a, b), b))

INLINE long integer_power(long base, long exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  ulong power = 1;
  for (ulong square = base; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) power *= square;
  return power;
}

INLINE float round_to_half(const float value) {
  ushort bits;
  vstore_half(value, 0, (half*)&bits);
  return vload_half(0, (const half*)&bits);
}

{% if cpu_compiler %}
// A CPU driver's own functions are calls that spill the registers, and go lane by lane on a masked score.
  {% for size in ([""] if lanes == 1 else ["", lanes]) %}
// Within 3e-7 of exp from -87 to 88, and 0 or infinity beyond. It is 2^n e^r, with r small.
INLINE __attribute__((overloadable)) float{{ size }} activation_exp(const float{{ size }} x) {
  const float rounder = 0x1.8p23f + 127.0f;  // leaves n, biased as an exponent, in the lowest bits
  const float{{ size }} biased = x * M_LOG2E_F + rounder, n = biased - rounder;
  const float{{ size }} r = x - n * 0.693115234375f - n * 3.19461849e-5f;  // ln 2, whose first part multiplies exactly
  const float{{ size }} series =
      1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
  return x < -87.0f ? 0.0f : x > 88.0f ? INFINITY : series * as_float{{ size }}(as_uint{{ size }}(biased) << 23);
}

// Abramowitz and Stegun, 26.2.17.
INLINE __attribute__((overloadable)) float{{ size }} normal_cdf(const float{{ size }} x) {
  const float{{ size }} t = 1.0f / (1.0f + 0.2316419f * fabs(x));
  const float{{ size }} series =
      t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const float{{ size }} tail = 0.398942280f * activation_exp(-0.5f * x * x) * series;
  return x < 0.0f ? tail : 1.0f - tail;
}

  {% endfor %}
{% else %}
#define activation_exp exp
#define normal_cdf(x) (0.5f + 0.5f * erf((x) * M_SQRT1_2_F))
{% endif %}

{% if "random_bits" in code %}
// Threefry-2x32 with 20 rounds (Salmon and others, 2011): 64 random bits for each key and counter.
INLINE ulong random_bits(const uint key0, const uint key1, uint low, uint high) {
  const uint keys[3] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDAu}, turns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  low += key0, high += key1;
  EACH(i, 20) {
    low += high;
    high = (high << turns[i % 8] | high >> (32 - turns[i % 8])) ^ low;
    if (i % 4 == 3) low += keys[(i / 4 + 1) % 3], high += keys[(i / 4 + 2) % 3] + i / 4 + 1;
  }
  return (ulong)high << 32 | low;
}
{% endif %}
{% if "double_bits" in code %}
// Between float and the bits of a double, so that a device without doubles can take and give them.
INLINE float from_double_bits(const ulong bits) {
  const int exponent = bits >> 52 & 0x7FF;
  const ulong fraction = bits & 0xFFFFFFFFFFFFFUL;
  const float size = exponent < 0x7FF ? ldexp(convert_float(fraction | 1UL << 52), exponent - 1075) : fraction ? NAN : INFINITY;
  return bits >> 63 ? -size : size;
}

INLINE ulong to_double_bits(const float value) {
  int exponent;
  const ulong fraction = (ulong)(as_uint(frexp(value, &exponent)) & 0x7FFFFF) << 29, sign = (ulong)(as_uint(value) >> 31) << 63;
  return value == 0.0f ? sign : sign | fraction | (ulong)(isfinite(value) ? exponent + 1022 : 0x7FF) << 52;
}
{% endif %}
