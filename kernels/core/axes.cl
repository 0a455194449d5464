{# Index arithmetic for kernels of any rank. Axis k has the index `ik` and the extent `EXTENT_k`. #}

{% macro unravel(flat, axes) -%}
  int rest_of_{{ flat }} = {{ flat }};
  {% for axis in axes | reverse %}
    {% if loop.last %}
  const int i{{ axis }} = rest_of_{{ flat }};
    {% else %}
  const int i{{ axis }} = rest_of_{{ flat }} % EXTENT_{{ axis }};
  rest_of_{{ flat }} /= EXTENT_{{ axis }};
    {% endif %}
  {% endfor %}
{%- endmacro %}

{% macro indices(axes) %}{% for axis in axes %}i{{ axis }}, {% endfor %}{% endmacro %}

{% macro offset(tensor, axes) %}(0{% for axis in axes %} + i{{ axis }} * {{ tensor }}_{{ axis }}{% endfor %}){% endmacro %}

{# Opens the loop over a work-item's rows, for `launch_by_rows`. `start` is where the row of x starts. #}
{% macro each_row(outer) -%}
  const int first_row = get_global_id(0) * ROWS_EACH, end_row = min(first_row + ROWS_EACH, ROWS);
  for (int row = first_row; row < end_row; row++) {
    {{ unravel("row", outer) }}
    const int start = {{ offset("x", outer) }};
{%- endmacro %}
