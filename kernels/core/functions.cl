// The functions and macros that elementwise expressions call.
#define POSITIVE(v) ((v) < REAL(0.0) ? REAL(0.0) : (v))
#define UNIT_CLAMP(v) (POSITIVE(v) > REAL(1.0) ? REAL(1.0) : POSITIVE(v))
#define FLOORED(remainder, divisor) \
  (remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder)
#define FLOORED_FMOD(a, b) (fmod(a, b) == REAL(0.0) ? copysign(a - a, b) : FLOORED(fmod(a, b), b))

// QUOTIENT, RECIPROCAL and ROOT are for results that may be rounded next, where 41 / 41 must not be 0.9999999.
#define DEVICE_QUOTIENT(a, b) ((a) / (b))
#define DEVICE_ROOT(a) sqrt(a)
{% if divides_exactly %}
#define QUOTIENT DEVICE_QUOTIENT
#define RECIPROCAL(b) DEVICE_QUOTIENT(REAL(1.0), b)
#define ROOT DEVICE_ROOT
{% else %}
// This device's division and square root may be a few ulp off. fma gives the exact remainder, which corrects that.
#define CORRECTED(value, step) (isfinite(step) && (step) != REAL(0.0) ? (value) + (step) : (value))
#define QUOTIENT(a, b) CORRECTED(DEVICE_QUOTIENT(a, b), DEVICE_QUOTIENT(fma(-DEVICE_QUOTIENT(a, b), b, a), b))
#define RECIPROCAL(b) CORRECTED(DEVICE_QUOTIENT(REAL(1.0), b), DEVICE_QUOTIENT(fma(-DEVICE_QUOTIENT(REAL(1.0), b), b, (b) * REAL(0.0) + REAL(1.0)), b))
#define ROOT(a) CORRECTED(DEVICE_ROOT(a), DEVICE_QUOTIENT(fma(-DEVICE_ROOT(a), DEVICE_ROOT(a), a), REAL(2.0) * DEVICE_ROOT(a)))
{% endif %}

{% if lanes == 1 %}
#define SINE sin
#define COSINE cos
#define TANGENT tan
{% else %}
// One huge angle makes PoCL 3.1 reduce its whole vector by a method that is wrong for tiny angles. For those, two
// terms of the series are as exact as a float.
#define IS_TINY_ANGLE(x) (fabs(x) < REAL(0x1p-6))
#define SINE(x) (IS_TINY_ANGLE(x) ? (x) * (REAL(1.0) - (x) * (x) * (REAL(1.0) / REAL(6.0))) : sin(x))
#define COSINE(x) (IS_TINY_ANGLE(x) ? REAL(1.0) - (x) * (x) * REAL(0.5) : cos(x))
#define TANGENT(x) (IS_TINY_ANGLE(x) ? (x) * (REAL(1.0) + (x) * (x) * (REAL(1.0) / REAL(3.0))) : tan(x))
{% endif %}

INLINE long integer_power(long base, long exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  ulong power = 1;
  for (ulong square = base; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) power *= square;
  return power;
}

INLINE real round_to_half(const real value) {
  ushort bits;
  vstore_half(value, 0, (half*)&bits);
  return vload_half(0, (const half*)&bits);
}

{% if cpu_compiler %}
// A CPU driver's own functions are calls that spill the registers, and go lane by lane on a masked score.
  {% for size in ([""] if lanes == 1 else ["", lanes]) %}
// activation_exp is within 1e-6 of exp from -87 to 88, and soon is 0 or infinity beyond. It computes 2^n 2^r, with r
// small. The series is summed in pairs, since the latency of dependent operations limits its speed.
INLINE __attribute__((overloadable)) float{{ size }} activation_exp(float{{ size }} x) {
  const float rounder = 0x1.8p23f + 127.0f;  // leaves n, biased as an exponent, in the lowest bits
  x = x < -88.0f ? -88.0f : x;
  x = x > 88.7f ? 88.7f : x;
  const float{{ size }} biased = x * M_LOG2E_F + rounder;
  const float{{ size }} coarse = x * M_LOG2E_F - (biased - rounder);
  const float{{ size }} r = coarse + x * 1.92596303e-8f, square = r * r;  // with what a float lacks of log2(e)
  const float{{ size }} low = 1.0f + r * 0.693147004f, middle = 0.240222424f + r * 0.0555073358f;
  const float{{ size }} high = 0.00967151299f + r * 0.00132647273f;
  return (low + square * (middle + square * high)) * as_float{{ size }}(as_uint{{ size }}(biased) << 23);
}

// exp(-x) is 2^n exp(r), and exp(r) is about above / below. That quotient shares the sigmoid's own division.
INLINE __attribute__((overloadable)) float{{ size }} sigmoid(float{{ size }} x) {
  const float rounder = 0x1.8p23f + 127.0f;
  x = x < -88.0f ? -88.0f : x;
  x = x > 87.0f ? 87.0f : x;
  const float{{ size }} biased = x * -M_LOG2E_F + rounder, r = (rounder - biased) * M_LN2_F - x;
  const float{{ size }} even = r * r + 12.0301363f, above = r * 6.01503049f + even, below = r * -6.01503049f + even;
  return below / (above * as_float{{ size }}(as_uint{{ size }}(biased) << 23) + below);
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
#define sigmoid(x) (REAL(1.0) / (REAL(1.0) + exp(-(x))))
#define normal_cdf(x) (REAL(0.5) + REAL(0.5) * erf((x) * REAL(0.7071067811865476)))
{% endif %}

{% if Opcode.RANDOM_BITS in opcodes %}
// Threefry-2x32 with 20 rounds (Salmon and others, 2011): 64 random bits for each key and counter.
INLINE ulong random_bits(const uint key0, const uint key1, uint low, uint high) {
  const uint keys[3] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDAu}, rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  low += key0, high += key1;
  EACH(i, 20) {
    low += high;
    high = (high << rotations[i % 8] | high >> (32 - rotations[i % 8])) ^ low;
    if (i % 4 == 3) low += keys[(i / 4 + 1) % 3], high += keys[(i / 4 + 2) % 3] + i / 4 + 1;
  }
  return (ulong)high << 32 | low;
}
{% endif %}
{% if Opcode.DOUBLE_BITS in opcodes %}
// These convert between a float and the bits of a double, so that a device without doubles can read and write them.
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
