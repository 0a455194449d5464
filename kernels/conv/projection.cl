{# Stores a vector of channels, from channel c on, in the row of `filtered` for one of the chunk's pixels. #}
{% macro keep(value, pixel) %}
  {% if dot %}
store_packed({{ value }}, filtered + ({{ pixel }}) * filtered_pixel, c);
  {%- else %}
store_vector({{ value }}, filtered + (({{ pixel }}) * filtered_pixel + c));
  {%- endif %}
{% endmacro %}

{# Multiplies the `pixels` rows of PROJECTING_K lanes at `filtered` by the projecting weights, and stores the results.
   It ends a kernel, and gives the microkernel its own tile and weights. #}
{% macro project(first_pixel) %}
#undef TILE_ROWS
#undef TILE_VECTORS
#undef w_load
#define TILE_ROWS PROJECTING_ROWS
#define TILE_VECTORS PROJECTING_VECTORS
#define w_load projecting_load
    for (int block = 0; block < BLOCKS; block++) {
      __global const projecting_type* ahead = projecting + min(block + 1, BLOCKS - 1) * PROJECTING_K * PANEL;
      for (int next = 0; next < pixels; next += TILE_ROWS) {
        const int pixel = FIRST_ROW(FULL_PROJECTING, next, pixels);
        operand_vec sum[TILE_ROWS][TILE_VECTORS];
        __global const operand* rows[TILE_ROWS];
        EACH_ROW {
          rows[r] = filtered + pixel * filtered_pixel + ROW_IN_TILE(FULL_PROJECTING, pixel, pixels) * filtered_pixel;
          EACH_VECTOR sum[r][v] = {{ "starts_load(starts + (block * PANEL + v * LANES), 1, LANES)" if dot else "0.0f" }};
        }
        __global const projecting_type* weights = projecting + block * PROJECTING_K * PANEL;
        const long pace = PACE(pixels);
        ACCUMULATE(sum, rows, weights, PANEL, PROJECTING_K, ahead, pace)
        EACH_SUM(WIDTH, TAIL, block * PANEL,
                 STORE_LANES(lane_count, sum[r][v], {{ first_pixel }} + pixel + ROW_IN_TILE(FULL_PROJECTING, pixel, pixels), column))
      }
    }
{% endmacro %}
