{% from "axes.cl" import indices, unravel %}
// A work-item takes SPAN elements from each of ROWS_EACH rows. STORE does all the work.
KERNEL void elementwise(PARAMETERS) {
  APPLY_OFFSETS
  const int first = get_global_id(0) * SPAN, end = first + min(SPAN, WIDTH - first);
  const int first_row = get_global_id(1) * ROWS_EACH, end_row = first_row + min(ROWS_EACH, ROWS - first_row);
  for (int row = first_row; row < end_row; row++) {
    {{ unravel("row", outer) }}
    for (int column = first; column < end; column += LANES) STORE(0.0f, {{ indices(outer) }}column)
  }
}
