{% include "microkernel.cl" %}
// A work-item computes ROWS_EACH rows of BLOCKS_EACH column blocks of one product, a tile at a time.
KERNEL void gemm_tiled(PARAMETERS) {
  APPLY_OFFSETS
  const int first_row = get_global_id(0) * ROWS_EACH, end_row = min(first_row + ROWS_EACH, ROWS);
  const int first_block = get_global_id(1) * BLOCKS_EACH, end_block = min(first_block + BLOCKS_EACH, BLOCKS);
  const int batch = get_global_id(2), outer = batch / INNER, inner = batch % INNER;
  if (batch >= BATCHES) return;
  a += outer * a_outer + inner * a_inner;
  w += outer * w_outer + inner * w_inner;

  for (int block = first_block; block < end_block; block++) {
    __global const w_type* ahead = w + min(block + 1, BLOCKS - 1) * w_block;
    for (int row = first_row, tile = 0; row < end_row; row += TILE_ROWS, tile++) {
      vec sum[TILE_ROWS][TILE_VECTORS];
      __global const float* rows[TILE_ROWS];
      EACH_ROW {
        rows[r] = a + min(row + r, ROWS - 1) * a_row;  // rows past the end repeat the last
        EACH_VECTOR sum[r][v] = 0.0f;
      }
      __global const w_type* weights = w + block * w_block;
      const long pace = w_k == PANEL ? PACE(tile) : 0;
      ACCUMULATE(sum, rows, weights, w_k, DEPTH, ahead, pace)
      EACH_ROW if (row + r < ROWS)
        EACH_VECTOR STORE(sum[r][v], outer, inner, row + r, block * PANEL + v * LANES)
    }
  }
}
