{% from "axes.cl" import offset, unravel %}
// Copies between views whose contiguous axes differ, a square of LANES by LANES at a time. y runs along the columns,
// and x along the rows. A work-item takes STRIPS_EACH strips of LANES rows.
KERNEL void transpose(PARAMETERS) {
  APPLY_OFFSETS
  const int first = get_global_id(0) * STRIPS_EACH, column = get_global_id(1) * LANES;
  if (column >= COLUMNS) return;
  for (int strip = first; strip < min(first + STRIPS_EACH, STRIPS); strip++) {
    const int plane = strip / PLANE_STRIPS, row = strip % PLANE_STRIPS * LANES;
    {{ unravel("plane", outer) }}
    __global const float* from = x + ({{ offset("x", outer) }} + column * x_column + row);
    __global float* to = y + ({{ offset("y", outer) }} + row * y_row + column);
    if (row + LANES <= ROWS && column + LANES <= COLUMNS) {
      vec square[LANES], next[LANES];
      EACH(i, LANES) square[i] = load_vector(from + i * x_column);
      EACH(level, {{ lanes.bit_length() - 1 }}) {
        EACH(i, LANES / 2) {
          next[i] = (vec)(square[2 * i].even, square[2 * i + 1].even);
          next[LANES / 2 + i] = (vec)(square[2 * i].odd, square[2 * i + 1].odd);
        }
        EACH(i, LANES) square[i] = next[i];
      }
      EACH(i, LANES) store_vector(square[i], to + i * y_row);
    } else {
      for (int i = 0; i < min(LANES, ROWS - row); i++)
        for (int j = 0; j < min(LANES, COLUMNS - column); j++) to[i * y_row + j] = from[j * x_column + i];
    }
  }
}
