{% include "microkernel.cl" %}
#define STREAMS 16
#define LEAD 4

// A batched matrix product for CPUs. A work-item computes ROWS_EACH rows of BLOCKS_EACH column blocks of one product,
// a register tile at a time.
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
      operand_vec sum[TILE_ROWS][TILE_VECTORS];
      __global const operand* rows[TILE_ROWS];
      EACH_ROW {
        rows[r] = a + min(row + r, ROWS - 1) * a_row;  // rows past the end repeat the last
        EACH_VECTOR sum[r][v] = START(block * PANEL + v * LANES);
      }
      __global const w_type* weights = w + block * w_block;
      const long pace = w_k == PANEL ? PACE(end_row - first_row) : 0;
{% if waits_for_memory %}
      if (ROWS <= TILE_ROWS) {
        // Each weight is used once, so memory is the limit. A core gets more bandwidth from several streams.
        const long part = K / STREAMS;
        for (long step = 0; step < part; step++) {
          const long lead = (step + LEAD < part ? LEAD : LEAD - part + K) * PANEL;
          #pragma nounroll
          for (long k = step; k < part * STREAMS; k += part) {
            EACH_VECTOR FETCH_NEAR(weights + k * PANEL + lead + v * LANES);
            STEP(sum, rows[r][k], weights + k * PANEL)
          }
        }
        for (long k = part * STREAMS; k < K; k++) STEP(sum, rows[r][k], weights + k * PANEL)
      } else
{% endif %}
      ACCUMULATE(sum, rows, weights, w_k, K, ahead, pace)
      EACH_SUM(WIDTH, TAIL, block * PANEL, STORE_LANES(lane_count, sum[r][v], outer, inner, min(row + r, ROWS - 1), column))
    }
  }
}
