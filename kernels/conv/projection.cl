{# Multiplies the `pixels` rows of INNER_WIDTH values at `filtered` by the projecting weights, and stores the results.
   It ends a kernel, and gives the microkernel its own tile and weights. #}
{% macro project(first_pixel) %}
#undef TILE_ROWS
#undef TILE_VECTORS
#undef w_load
#define TILE_ROWS PROJECTING_ROWS
#define TILE_VECTORS PROJECTING_VECTORS
#define w_load projecting_load
    for (int block = 0; block < BLOCKS; block++) {
      __global const projecting_type* ahead = projecting + min(block + 1, BLOCKS - 1) * INNER_WIDTH * PANEL;
      for (int pixel = 0, tile = 0; pixel < pixels; pixel += TILE_ROWS, tile++) {
        vec sum[TILE_ROWS][TILE_VECTORS];
        __global const float* rows[TILE_ROWS];
        EACH_ROW {
          rows[r] = filtered + min(pixel + r, pixels - 1) * filtered_pixel;
          EACH_VECTOR sum[r][v] = 0.0f;
        }
        __global const projecting_type* weights = projecting + block * INNER_WIDTH * PANEL;
        const long pace = PACE(pixels);
        ACCUMULATE(sum, rows, weights, PANEL, INNER_WIDTH, ahead, pace)
        EACH_VECTOR if (block * PANEL + v * LANES < WIDTH)  // storing the last row again is cheaper than a test of each
          EACH_ROW STORE(sum[r][v], {{ first_pixel }} + min(pixel + r, pixels - 1), block * PANEL + v * LANES)
      }
    }
{% endmacro %}
