{% from "axes.cl" import offset, unravel %}
// A work-item owns ROWS_EACH rows. Updates that may collide are in one row, and are applied in order,
// so the result needs no atomics and is the same every time.
KERNEL void scatter(PARAMETERS) {
  APPLY_OFFSETS
  const int first_row = get_global_id(0) * ROWS_EACH, end_row = min(first_row + ROWS_EACH, ROWS);
  for (int move = 0; move < STEPS; move++) {
    {{ unravel("move", range(apart, rank)) }}
    for (int row = first_row; row < end_row; row++) {
      {{ unravel("row", range(apart)) }}
      const int further = offsets[{{ offset("offsets", range(rank)) }}];
      if (further < 0) continue;
      const int at = {{ offset("y", range(rank)) }} + further;
      const VALUE_TYPE old = READ(y, at), update = READ(updates, {{ offset("updates", range(rank)) }});
      WRITE(y, at, {{ combine }});
    }
  }
}
