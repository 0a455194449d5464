{% set side, taps = matrix | length, matrix[0] | length %}
{% macro mixed(row, operand) %}({% for factor in row %}{% if factor %} + {{ factor }} * {{ operand % loop.index0 }}{% endif %}{% endfor %}){% endmacro %}
// Winograd's transform of weights that are not constant: each filter g becomes G g G'.
// A work-item takes SPAN filters of one panel.
KERNEL void winograd_weights(PARAMETERS) {
  APPLY_OFFSETS
  const int first = get_global_id(0) * SPAN, panel = get_global_id(1);
  if (panel >= PANELS) return;
  for (int c = first; c < min(first + SPAN, WIDTH); c += LANES) {
    const int count = min(LANES, WIDTH - c);
    vec filter[{{ taps }}][{{ taps }}], line[{{ taps }}];
    EACH(i, {{ taps }}) EACH(j, {{ taps }}) filter[i][j] = x_load(x + (panel * x_panel + (i * {{ taps }} + j) * x_tap + c), 1, count);
{% for down in matrix %}
    {% set i = loop.index0 %}
    EACH(j, {{ taps }}) line[j] = {{ mixed(down, "filter[%d][j]") }};
  {% for across in matrix %}
    y_store({{ mixed(across, "line[%d]") }}, y + (panel * y_panel + {{ i * side + loop.index0 }} * y_position + c), 1, count);
  {% endfor %}
{% endfor %}
  }
}
