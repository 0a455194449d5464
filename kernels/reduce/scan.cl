{% from "axes.cl" import each_row, indices %}
{% set sign = "+" if kind == "sum" else "*" %}
// A running sum or product. A work-item walks along one of the PARTS of each of ROWS_EACH rows. If there are several
// parts, a first launch computes their totals.
KERNEL void scan(PARAMETERS) {
  APPLY_OFFSETS
  const int part = get_global_id(1);
  if (part >= PARTS) return;
  const int first = min((long)part * SPAN, (long)WIDTH), end = first + min(SPAN, WIDTH - first);
  {{ each_row(outer) }}
    RESULT_TYPE total = {{ 0 if kind == "sum" else 1 }};
{% if only_totals %}
    for (int c = first; c < end; c++) total {{ sign }}= READ(x, start + c * x_column);
    totals[row * PARTS + part] = total;
{% else %}
  {% if has_totals %}
    for (int before = 0; before < part; before++) total {{ sign }}= totals[row * PARTS + before];
  {% endif %}
    for (int c = first; c < end; c++) {
      const RESULT_TYPE before = total;
      total {{ sign }}= READ(x, start + c * x_column);
      STORE(EXCLUSIVE ? before : total, {{ indices(outer) }}c)
    }
{% endif %}
  }
}
