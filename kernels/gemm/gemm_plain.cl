// A batched matrix product of any element type. A work-item computes one element of the output.
KERNEL void gemm_plain(PARAMETERS) {
  APPLY_OFFSETS
  const int column = get_global_id(0), row = get_global_id(1), batch = get_global_id(2);
  if (column >= COLUMNS || row >= ROWS || batch >= BATCHES) return;
  const int outer = batch / INNER, inner = batch % INNER;
  const int a_start = outer * a_outer + inner * a_inner + row * a_row;
  const int b_start = outer * b_outer + inner * b_inner + column * b_column;
  RESULT_TYPE sum = 0;
  for (int k = 0; k < K; k++) sum += (READ(a, a_start + k * a_k){{ " - ZERO" if integers }}) * READ(b, b_start + k * b_k);
  STORE(sum, outer, inner, row, column)
}
