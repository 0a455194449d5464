{% include "microkernel.cl" %}
#define EACH_COLUMN EACH(c, TILE_COLUMNS)
#define LEAD 256

// A matrix product that reads its second factor unpacked. A work-item computes ROWS_EACH rows of BLOCKS_EACH blocks
// of LANES columns. Vectors run along K, so each result is first a vector of partial sums.
KERNEL void gemm_dots(PARAMETERS) {
  APPLY_OFFSETS
  const int first_row = get_global_id(0) * ROWS_EACH, end_row = min(first_row + ROWS_EACH, ROWS);
  const int first_block = get_global_id(1) * BLOCKS_EACH, end_block = min(first_block + BLOCKS_EACH, BLOCKS);
  const int batch = get_global_id(2), outer = batch / INNER, inner = batch % INNER;
  if (batch >= BATCHES) return;
  a += outer * a_outer + inner * a_inner;
  w += outer * w_outer + inner * w_inner;

  for (int block = first_block; block < end_block; block++)
    for (int row = first_row; row < end_row; row += TILE_ROWS) {
      vec partial[TILE_ROWS][LANES];
      __global const float* rows[TILE_ROWS];
      EACH_ROW rows[r] = a + min(row + r, ROWS - 1) * a_row;  // rows and columns past the end repeat the last
      #pragma nounroll
      for (int first = 0; first < LANES; first += TILE_COLUMNS) {
        vec sum[TILE_ROWS][TILE_COLUMNS];
        __global const w_type* columns[TILE_COLUMNS];
        EACH_COLUMN {
          columns[c] = w + min(block * LANES + first + c, WIDTH - 1) * w_column;
          EACH_ROW sum[r][c] = 0.0f;
        }
        #pragma nounroll
        for (long k = 0; k < K; k += LANES) {
          const long lead = k + LEAD < K ? LEAD : LEAD - K + TILE_COLUMNS * w_column;
          vec weight[TILE_COLUMNS];
          EACH_COLUMN {
            FETCH_NEAR(columns[c] + k + lead);
            weight[c] = LOAD_OF(w, columns[c], 1, k, K, K_TAIL);
          }
          EACH_ROW {
            const vec input = LOAD_OF(a, rows[r], 1, k, K, K_TAIL);
            EACH_COLUMN sum[r][c] += input * weight[c];
          }
        }
        EACH_ROW EACH_COLUMN partial[r][first + c] = sum[r][c];
      }
      for (int r = 0; r < min(TILE_ROWS, ROWS - row); r++) {
        SUM_EACH(partial[r])
        STORE(partial[r][0], outer, inner, row + r, block * LANES)
      }
    }
}
