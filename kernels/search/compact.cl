// Lists the positions where x is not zero.
// A work-item takes one of the PARTS of x. A first launch counts each part, so that the second knows where it starts.
KERNEL void compact(PARAMETERS) {
  APPLY_OFFSETS
  const int part = get_global_id(0);
  if (part >= PARTS) return;
  const int first = min((long)part * SPAN, (long)WIDTH), end = first + min(SPAN, WIDTH - first);
  int count = 0;
{% if only_counts %}
  for (int c = first; c < end; c++) count += READ(x, c * x_0) != 0;
  counts[part] = count;
{% else %}
  {% if has_counts %}
  for (int before = 0; before < part; before++) count += counts[before];
  {% endif %}
  APPENDING for (int c = first; c < end; c++)
    if (READ(x, c * x_0) != 0) positions[count++] = c;
  if (part == PARTS - 1) y[0] = count;
{% endif %}
}
