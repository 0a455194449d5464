{% from "axes.cl" import each_row, indices %}
// A work-item walks along ROWS_EACH rows.
KERNEL void scan(PARAMETERS) {
  APPLY_OFFSETS
  {{ each_row(outer) }}
    RESULT_TYPE total = {{ 0 if kind == "sum" else 1 }};
    for (int c = 0; c < WIDTH; c++) {
      const RESULT_TYPE before = total;
      total {{ "+" if kind == "sum" else "*" }}= READ(x, start + c * x_column);
      STORE(EXCLUSIVE ? before : total, {{ indices(outer) }}c)
    }
  }
}
