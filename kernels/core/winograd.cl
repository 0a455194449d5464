// Winograd's transforms, which all of its kernels include.
// A patch of SIDE x SIDE inputs gives OUTS x OUTS outputs from SIDE x SIDE products for each pair of channels.
#define POSITIONS (SIDE * SIDE)

// The transforms along one axis, in place, for the interpolation points 0, +-A (+-B) and infinity.
#if SIDE == 7
// Here they are +-A, +-B, +-C and infinity. A pair's two lines are the even part of the inputs, plus and minus the odd.
#define EVEN(d, P, Q) ((P * P * Q * Q) * d(1) + (d(5) - (P * P + Q * Q) * d(3)))
#define ODD(d, P, Q) ((P * P * Q * Q) * d(0) + (d(4) - (P * P + Q * Q) * d(2)))
#define TRANSFORM_INPUT(d) { \
  const vec even_a = EVEN(d, B, C), even_b = EVEN(d, A, C), even_c = EVEN(d, A, B); \
  const vec odd_a = ODD(d, B, C), odd_b = ODD(d, A, C), odd_c = ODD(d, A, B); \
  d(6) = (A * A * B * B) * d(2) + (d(6) - (A * A + B * B) * d(4)) - (C * C) * odd_c; \
  d(0) = even_a + A * odd_a, d(1) = even_a - A * odd_a; \
  d(2) = even_b + B * odd_b, d(3) = even_b - B * odd_b; \
  d(4) = even_c + C * odd_c, d(5) = even_c - C * odd_c; }
#define TRANSFORM_OUTPUT(m) { \
  const vec even_a = m(0) + m(1), even_b = m(2) + m(3), even_c = m(4) + m(5); \
  const vec odd_a = m(0) - m(1), odd_b = m(2) - m(3), odd_c = m(4) - m(5); \
  m(0) = even_a + even_b + even_c; \
  m(1) = A * odd_a + B * odd_b + C * odd_c; \
  m(2) = (A * A) * even_a + (B * B) * even_b + (C * C) * even_c; \
  m(3) = (A * A * A) * odd_a + (B * B * B) * odd_b + (C * C * C) * odd_c; \
  m(4) = (A * A * A * A) * even_a + (B * B * B * B) * even_b + (C * C * C * C) * even_c; \
  m(OUTS - 1) += m(6); }
#elif SIDE == 6
#define TRANSFORM_INPUT(d) { \
  const vec even_a = d(4) - (B * B) * d(2), odd_a = d(3) - (B * B) * d(1); \
  const vec even_b = d(4) - (A * A) * d(2), odd_b = d(3) - (A * A) * d(1); \
  d(0) = (A * A * B * B) * d(0) + (d(4) - (A * A + B * B) * d(2)); \
  d(5) = (A * A * B * B) * d(1) + (d(5) - (A * A + B * B) * d(3)); \
  d(1) = even_a + A * odd_a, d(2) = even_a - A * odd_a; \
  d(3) = even_b + B * odd_b, d(4) = even_b - B * odd_b; }
#define TRANSFORM_OUTPUT(m) { \
  const operand_vec even_a = m(1) + m(2), odd_a = m(1) - m(2), even_b = m(3) + m(4), odd_b = m(3) - m(4); \
  m(0) += even_a + even_b; \
  m(1) = OUTS == 2 ? A * odd_a + (B * odd_b + m(5)) : A * odd_a + B * odd_b; \
  m(2) = (A * A) * even_a + (B * B) * even_b; \
  m(3) = (A * A * A) * odd_a + ((B * B * B) * odd_b + m(5)); }
#elif SIDE == 5
// At stride 2, the two windows share only their middle input, which meets the sum of its two weights.
#define TRANSFORM_INPUT(d) { d(0) -= d(2), d(4) -= d(2); }
#define TRANSFORM_OUTPUT(m) { m(0) += m(1) + m(2), m(1) = m(2) + m(3) + m(4); }
#else
#define TRANSFORM_INPUT(d) { \
  const vec odd = d(1); \
  d(0) = d(2) - d(0), d(3) -= odd, d(1) = d(2) + odd, d(2) -= odd; }
#define TRANSFORM_OUTPUT(m) { m(0) += m(1) + m(2), m(1) += m(3) - m(2); }
#endif
#define COLUMN(i) patch[i][j]
#define ROW(j) patch[i][j]

// Each output of a patch has the rounding errors of its largest input, also if that lies outside its window. A patch
// is reported if it is not finite, or if it has a large value that is FAR times others.
#define FAR 1024.0f
#define SQUARES(count) vec squares = 0.0f; EACH(i, count) EACH(j, count) squares += patch[i][j] * patch[i][j];
{% if lanes > 1 %}
// WATCH_OUTPUTS reports a patch with a large output, and a pixel whose channels are all small.
#define WATCH_OUTPUTS { \
  SQUARES(OUTS) \
  if (!all(squares < 256.0f * 256.0f)) { \
    const float least = sqrt({% for i in range(lanes) %}squares.s{{ "%x" % i }}{{ "" if loop.last else " + " }}{% endfor %}) / (2 * FAR); \
    EACH(i, OUTS) EACH(j, OUTS) if (oh + i < OUT_H && ow + j < OUT_W && !any(fabs(patch[i][j]) > least)) REPORT_MIXING; } }
{% endif %}
// WATCH_INPUTS looks at one channel of the inputs. A few of them may be small by chance, and any number may be zero.
#define WATCH_INPUTS { \
  SQUARES(SIDE) \
  if (!(squares < FAR * FAR)) { \
    const float least = sqrt(squares) / (2 * FAR); \
    int small = 0; \
    EACH(i, SIDE) EACH(j, SIDE) small += patch[i][j] != 0.0f && fabs(patch[i][j]) < least; \
    if (small > 5 || !(least < FAR)) REPORT_MIXING; } }

// Patches are numbered across the batch.
#define LOCATE(index) \
  const int ow = (index) % PATCHES_W * OUTS, oh = (index) / PATCHES_W % PATCHES_H * OUTS, n = (index) / PATCHES_W / PATCHES_H;

