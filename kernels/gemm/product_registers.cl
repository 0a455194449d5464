{% import "product.cl" as product with context %}
{{ product }}
// A product or convolution for GPUs. A work-item computes one tile, straight from global memory. Its neighbours along
// the first dimension read the same inputs and the next weights, so the caches do what local memory would.
KERNEL void product_registers(PARAMETERS) {
  APPLY_OFFSETS
  const int first_column = get_global_id(0) * TILE_VECTORS * 4, first_row = get_global_id(1) * TILE_ROWS;
  if (first_column >= WIDTH || first_row >= ROWS || get_global_id(2) >= PRODUCTS * SPLIT_K) return;
  {{ product.enter_product() }}

  Place rows[TILE_ROWS];
  sum_vec sum[TILE_ROWS][TILE_VECTORS];
  EACH(r, TILE_ROWS) {
    FIND_ROW(rows[r], first_row + r)
    EACH(v, TILE_VECTORS) sum[r][v] = 0;
  }

  for (int q = first_vec4; q < end_vec4;) {
    const int tap_index = TAP_OF(q), end_of_run = min(min((tap_index + 1) * TAP_VEC4S, end_vec4), q + RUN_VEC4S);
    Place tap;
    FIND_TAP(tap, tap_index)
    BEGIN_RUN
    for (; q < end_of_run; q++) {
      operand_vec inputs[TILE_ROWS];
      EACH(r, TILE_ROWS) inputs[r] = LOAD_A(rows[r], tap, (q - tap_index * TAP_VEC4S) * 4);
      EACH(i, 4) EACH(v, TILE_VECTORS) {
        const operand_vec weights = LOAD_B(q * 4 + i, first_column + v * 4);
        EACH(r, TILE_ROWS) MULTIPLY_ADD(run[r][v], COMPONENT(inputs[r], i), weights);
      }
    }
    END_RUN
  }
  {{ product.finish_sums() }}
  {{ product.store_tile("first_row + r", "first_column + v * 4") }}
}
