{% from "axes.cl" import offset, unravel %}
{% include "ranking.cl" %}
// Puts `sinking` at `slot` of a heap of `size` entries, and sifts it down. The worst entry is at the root.
INLINE void sink(__global entry* heap, const entry sinking, int slot, const int size) {
  for (int child = 2 * slot + 1; child < size; slot = child, child = 2 * slot + 1) {
    child += BEATS(heap[child], heap[min(child + 1, size - 1)]);
    if (BEATS(heap[child], sinking)) break;
    heap[slot] = heap[child];
  }
  heap[slot] = sinking;
}

// A work-item takes one of the PARTS of ROWS_EACH rows. It keeps the part's K best entries as a heap, then sorts it.
KERNEL void top_k(PARAMETERS) {
  APPLY_OFFSETS
  const int part = get_global_id(0), first_row = get_global_id(1) * ROWS_EACH;
  if (part >= PARTS) return;
  const int first = min((long)part * SPAN, (long)WIDTH), end = first + min(SPAN, WIDTH - first);
  for (int row = first_row; row < min(first_row + ROWS_EACH, ROWS); row++) {
    {{ unravel("row", outer) }}
    const int start = {{ offset("x", outer) }};
    __global entry* heap = (__global entry*)runs + (row * PARTS + part) * K;
    int size = 0, c = first;
    APPENDING for (; c < end && size < K; c++) {
      const VALUE_TYPE value = READ(x, start + c * x_column);
      if ({{ "value > READ(floor, 0)" if has_floor else "true" }}) heap[size++] = entry_of(value, c);
    }
    for (int slot = size / 2 - 1; slot >= 0; slot--) sink(heap, heap[slot], slot, size);
    for (entry worst = c < end ? heap[0] : MISSING; c < end; c++) {
      const VALUE_TYPE value = READ(x, start + c * x_column);
      const entry next = entry_of(value, c);
      if (BEATS(next, worst){{ " && value > READ(floor, 0)" if has_floor }}) {
        sink(heap, next, 0, size);
        worst = heap[0];
      }
    }
#define PUT(slot, e) {{ "y[row * K + slot] = POSITION(e)" if is_last else "heap[slot] = e" }}
    for (int last = size - 1; last >= 0; last--) {
      const entry worst = heap[0];
      sink(heap, heap[last], 0, last);
      PUT(last, worst);
    }
    for (int slot = size; slot < K; slot++) PUT(slot, MISSING);
  }
}
