{% from "axes.cl" import offset, unravel %}
// Combines updates with the elements of y at their offsets.
// Updates that may collide are in one row, and one work-item applies them in order. So the result needs no atomics,
// and is the same every time.
#define OFFSET offsets[{{ offset("offsets", range(rank)) }}]
#define APPLY(further) { \
  const int at = {{ offset("y", range(rank)) }} + further; \
  const VALUE_TYPE old = READ(y, at), update = READ(updates, {{ offset("updates", range(rank)) }}); \
  WRITE(y, at, {{ combine }}); }

KERNEL void scatter(PARAMETERS) {
  APPLY_OFFSETS
{% if is_sorted %}
  // The updates of a row are sorted by their offsets. A work-item at the first of equal ones applies them all.
  const int row = get_global_id(0), first = get_global_id(1);
  if (row >= ROWS || first >= STEPS) return;
  {{ unravel("row", range(apart)) }}
  int destination = -1;
  for (int place = first > 0 ? first - 1 : 0; place < STEPS; place++) {
    const int move = order[{{ offset("order", range(apart)) }} + place];
    {{ unravel("move", range(apart, rank)) }}
    const int further = OFFSET;
    if (place >= first && (further < 0 || (further == destination) == (place == first))) return;
    destination = further;
    if (place >= first) APPLY(further)
  }
{% else %}
  // A work-item takes ROWS_EACH rows, and of their updates those that go to its own SPAN of offsets.
  const int first_row = get_global_id(0) * ROWS_EACH, end_row = min(first_row + ROWS_EACH, ROWS);
  const uint lowest = get_global_id(1) * (uint)SPAN;
  if (get_global_id(1) >= PARTS) return;
  for (int move = 0; move < STEPS; move++) {
    {{ unravel("move", range(apart, rank)) }}
    for (int row = first_row; row < end_row; row++) {
      {{ unravel("row", range(apart)) }}
      const int further = OFFSET;
      if (further - lowest < SPAN) APPLY(further)
    }
  }
{% endif %}
}
