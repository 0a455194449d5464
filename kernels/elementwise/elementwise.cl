{% from "axes.cl" import indices, unravel %}
// Evaluates the output's expression, which STORE holds. A work-item takes SPAN elements from each of ROWS_EACH rows.
KERNEL void elementwise(PARAMETERS) {
  APPLY_OFFSETS
  const int first = get_global_id(0) * SPAN, end = first + min(SPAN, WIDTH - first);
  const int first_row = get_global_id(1) * ROWS_EACH, end_row = first_row + min(ROWS_EACH, ROWS - first_row);
  for (int row = first_row; row < end_row; row++) {
    {{ unravel("row", outer) }}
    for (int column = first; column < end; column += LANES) STORE(REAL(0.0), {{ indices(outer) }}column)
  }
}
