{% from "axes.cl" import each_row, offset %}
#define HEAP(slot) y[{{ offset("y", outer) }} + (slot) * y_{{ outer | length }}]
#define VALUE(position) READ(x, start + (int)(position) * x_column)

// NaN counts as the largest, as in PyTorch.
INLINE bool beats(const VALUE_TYPE a, const int a_position, const VALUE_TYPE b, const int b_position) {
  if (a == b || (a != a && b != b)) return a_position < b_position;
  return (a > b || a != a) == LARGEST;
}
#define BEATS(a, b) beats(VALUE(a), a, VALUE(b), b)

// Puts `position` at `top` of a heap of `size`, and lets it sink. The worst position is at the root.
#define SINK(position, top, size) { \
  const int sinking = position; \
  int slot = top; \
  for (int child = 2 * slot + 1; child < (size); slot = child, child = 2 * slot + 1) { \
    if (child + 1 < (size) && BEATS(HEAP(child), HEAP(child + 1))) child++; \
    if (BEATS(HEAP(child), sinking)) break; \
    HEAP(slot) = HEAP(child); \
  } \
  HEAP(slot) = sinking; }

// A work-item takes ROWS_EACH rows. It keeps a row's K best positions as a heap in the output, then sorts it.
KERNEL void top_k(PARAMETERS) {
  APPLY_OFFSETS
  {{ each_row(outer) }}
    for (int c = K - 1; c >= 0; c--) SINK(c, c, K)
    for (int c = K; c < WIDTH; c++)
      if (BEATS(c, HEAP(0))) SINK(c, 0, K)
    for (int size = K - 1; size > 0; size--) {
      const int last = HEAP(size);
      HEAP(size) = HEAP(0);
      SINK(last, 0, size)
    }
  }
}
