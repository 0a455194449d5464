{% from "axes.cl" import offset, unravel %}
// Interleaves the rows of a few tensors: y[column, k] = xk[column]. A work-item takes SPAN columns from each of
// ROWS_EACH rows. The last one also takes the tail, as a whole vector that overlaps the one before.
KERNEL void interleave(PARAMETERS) {
  APPLY_OFFSETS
  const int first = get_global_id(0) * SPAN, end = WIDTH - first - LANES < SPAN ? WIDTH : first + SPAN;
  const int first_row = get_global_id(1) * ROWS_EACH, end_row = first_row + min(ROWS_EACH, ROWS - first_row);
  for (int row = first_row; row < end_row; row++) {
    {{ unravel("row", outer) }}
    for (int next = first; next < end; next += LANES) {
      const int column = min(next, WIDTH - LANES);
{% for k in range(count) %}
      const vec v{{ k }} = x{{ k }}_load(x{{ k }} + ({{ offset("x%d" % k, outer) }} + column), 1, LANES);
{% endfor %}
      __global y_type* to = y + ({{ offset("y", outer) }} + column * {{ count }});
{% for vector in range(count * lanes) | batch(lanes) %}
      y_store((vec)({% for at in vector %}v{{ at % count }}.s{{ "%x" % (at // count) }}{{ "" if loop.last else ", " }}{% endfor %}), to + {{ vector[0] }}, 1, LANES);
{% endfor %}
    }
  }
}
