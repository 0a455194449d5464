{% include "microkernel.cl" %}
#define BLOCK_WEIGHTS (TAPS_D * TAPS_H * TAPS_W * PANEL * GROUP_INPUTS)

// Direct convolution for CPUs. A work-item computes ROWS_EACH pixels of BLOCKS_EACH channel blocks, a tile at a time.
// A tile's pixels continue across rows and images, so tiles are full at any width. A tap in the padding reads `zeros`.
KERNEL void conv_direct(PARAMETERS) {
  APPLY_OFFSETS
  const int first_pixel = get_global_id(0) * ROWS_EACH, end_pixel = min(first_pixel + ROWS_EACH, ROWS);
  const int first_block = get_global_id(1) * BLOCKS_EACH, end_block = min(first_block + BLOCKS_EACH, BLOCKS);

  for (int block = first_block; block < end_block; block++) {
    const int group = block / GROUP_BLOCKS, channel = block % GROUP_BLOCKS * PANEL;
    int next_w = first_pixel % OUT_W, next_h = first_pixel / OUT_W % OUT_H;
    int next_d = first_pixel / OUT_W / OUT_H % OUT_D, next_n = first_pixel / OUT_W / OUT_H / OUT_D;
    __global const w_type* ahead = w + min(block + 1, BLOCKS - 1) * BLOCK_WEIGHTS;

    for (int pixel = first_pixel, tile = 0; pixel < end_pixel; pixel += TILE_ROWS, tile++) {
      operand_vec sum[TILE_ROWS][TILE_VECTORS];
      int n[TILE_ROWS], od[TILE_ROWS], oh[TILE_ROWS], ow[TILE_ROWS], corner[TILE_ROWS];
      EACH_ROW {
        n[r] = next_n, od[r] = next_d, oh[r] = next_h, ow[r] = next_w;
        corner[r] = n[r] * x_n + (od[r] * STRIDE_D - PAD_D) * x_d + (oh[r] * STRIDE_H - PAD_H) * x_h
                  + (ow[r] * STRIDE_W - PAD_W) * x_w + group * x_group;
        EACH_VECTOR sum[r][v] = START(block * PANEL + v * LANES);
        if (pixel + r + 1 < ROWS && ++next_w == OUT_W) {  // pixels past the end repeat the last
          next_w = 0;
          if (++next_h == OUT_H) {
            next_h = 0;
            if (++next_d == OUT_D) next_d = 0, next_n++;
          }
        }
      }

      __global const w_type* weights = w + block * BLOCK_WEIGHTS;
      const long pace = PACE(end_pixel - first_pixel);
      #pragma nounroll
      for (int kd = 0; kd < TAPS_D * DILATION_D; kd += DILATION_D)
        #pragma nounroll
        for (int kh = 0; kh < TAPS_H * DILATION_H; kh += DILATION_H) {
          // A pixel whose line of taps is outside gets a column that no tap can bring inside.
          int column[TILE_ROWS];
          EACH_ROW {
            const bool inside = (uint)(od[r] * STRIDE_D - PAD_D + kd) < IN_D
                              & (uint)(oh[r] * STRIDE_H - PAD_H + kh) < IN_H;
            column[r] = inside ? ow[r] * STRIDE_W - PAD_W : IN_W;
          }
          #pragma nounroll
          for (int kw = 0; kw < TAPS_W * DILATION_W; kw += DILATION_W) {
            const int tap = kd * x_d + kh * x_h + kw * x_w;
            __global const operand* rows[TILE_ROWS];
            EACH_ROW rows[r] = (uint)(column[r] + kw) < IN_W ? x + (corner[r] + tap) : zeros;
            ACCUMULATE(sum, rows, weights, PANEL, GROUP_INPUTS, ahead, pace)
          }
        }

#ifdef REPORT_MIXING
      // Narrow groups share a vector, with zero weights between them. A NaN or an infinity crosses those.
      vec total = sum[0][0];
      EACH_ROW EACH_VECTOR if (r + v) total += sum[r][v];
      if (!all(fabs(total) < INFINITY)) REPORT_MIXING;
#endif
      EACH_SUM(WIDTH, TAIL, channel, STORE_LANES(lane_count, sum[r][v], n[r], od[r], oh[r], ow[r], group, column))
    }
  }
}
