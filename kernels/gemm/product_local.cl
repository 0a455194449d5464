{% import "product.cl" as product with context %}
{{ product }}
#define ITEMS_DOWN (BLOCK_ROWS / TILE_ROWS)
#define ITEMS_ACROSS (BLOCK_VECTORS / TILE_VECTORS)
#define ITEMS (ITEMS_DOWN * ITEMS_ACROSS)
#define A_PITCH (BLOCK_ROWS / 4 + 1)  // a's tile is transposed, and the spare vec4 spreads those writes over the banks
#define SLICE_VEC4S (K_TILE_VEC4S * 4 * (A_PITCH + BLOCK_VECTORS))
#define A_LOADS (BLOCK_ROWS * K_TILE_VEC4S / ITEMS)
#define B_LOADS (BLOCK_VECTORS * K_TILE_VEC4S * 4 / ITEMS)

// Neighbouring work-items load neighbouring vec4s. PLACE_A finds the part of their places that no K-tile changes.
{% if transposed %}
#define ITEMS_IN_ROW (ITEMS / (K_TILE_VEC4S * 4))
#define A_VEC4(load) (item % ITEMS_IN_ROW + load * ITEMS_IN_ROW)
#define PLACE_A \
  Place taps[A_LOADS]; \
  int channels[A_LOADS]; \
  EACH(load, A_LOADS) { \
    const int q = min(first_row / 4 + A_VEC4(load), (ROWS - 1) / 4), tap_index = TAP_OF(q); \
    FIND_TAP(taps[load], tap_index) \
    channels[load] = (q - tap_index * TAP_VEC4S) * 4; \
  }
#define FETCH_A(k_start) \
  const int k = (k_start) * 4 + item / ITEMS_IN_ROW; \
  Place row; \
  FIND_ROW(row, min(k, K_LENGTH - 1)) \
  EACH(load, A_LOADS) next_a[load] = k < min(end_vec4 * 4, K_LENGTH) ? LOAD_A(row, taps[load], channels[load]) : (operand_vec)(0);
#define STAGE_A EACH(load, A_LOADS) a_tile[item / ITEMS_IN_ROW][A_VEC4(load)] = next_a[load];
{% else %}
#define A_ROW(load) (item / K_TILE_VEC4S + load * (ITEMS / K_TILE_VEC4S))
#define PLACE_A Place rows[A_LOADS]; EACH(load, A_LOADS) FIND_ROW(rows[load], first_row + A_ROW(load))
#define FETCH_A(k_start) \
  const int q = (k_start) + item % K_TILE_VEC4S, tap_index = TAP_OF(q); \
  Place tap; \
  FIND_TAP(tap, tap_index) \
  EACH(load, A_LOADS) next_a[load] = q < end_vec4 ? LOAD_A(rows[load], tap, (q - tap_index * TAP_VEC4S) * 4) : (operand_vec)(0);
#define STAGE_A EACH(load, A_LOADS) EACH(i, 4) \
  ((__local operand*)a_tile[item % K_TILE_VEC4S * 4 + i])[A_ROW(load)] = COMPONENT(next_a[load], i);
{% endif %}
#define B_ROW(load) (item / BLOCK_VECTORS + load * (ITEMS / BLOCK_VECTORS))
#define FETCH_K_TILE(k_start) { \
  FETCH_A(k_start) \
  EACH(load, B_LOADS) { \
    const int k = (k_start) * 4 + B_ROW(load); \
    next_b[load] = k < end_vec4 * 4 ? LOAD_B(k, first_column + item % BLOCK_VECTORS * 4) : (operand_vec)(0); \
  } }

// A work-group computes a block of the output. It brings a and b through local memory one K-tile at a time,
// and fetches the next K-tile into registers while it multiplies. Each work-item sums a tile whose vec4s are spread
// over the block, so that neighbours read neighbouring banks. The work-items form K_SLICES slices, and each slice
// takes every K_SLICES-th K-tile.
KERNEL __attribute__((reqd_work_group_size(ITEMS * K_SLICES, 1, 1))) void product_local(PARAMETERS) {
  APPLY_OFFSETS
  __local operand_vec k_tiles[K_SLICES * SLICE_VEC4S];
  const int slice = K_SLICES > 1 ? get_local_id(0) / ITEMS : 0, item = get_local_id(0) - slice * ITEMS;
  // These are arrays of rows, since flat indices cost more registers.
  __local operand_vec (*a_tile)[A_PITCH] = (__local operand_vec (*)[A_PITCH])(k_tiles + slice * SLICE_VEC4S);
  __local operand_vec (*b_tile)[BLOCK_VECTORS] = (__local operand_vec (*)[BLOCK_VECTORS])(a_tile + K_TILE_VEC4S * 4);
  const int down = item / ITEMS_ACROSS, across = item % ITEMS_ACROSS;
  const int block = get_group_id(0), first_row = block / BLOCKS_ACROSS * BLOCK_ROWS;
  const int first_column = block % BLOCKS_ACROSS * BLOCK_VECTORS * 4;
  {{ product.enter_product() }}

  PLACE_A
  operand_vec next_a[A_LOADS], next_b[B_LOADS];
  sum_vec sum[TILE_ROWS][TILE_VECTORS];
  EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) sum[r][v] = 0;

  FETCH_K_TILE(first_vec4 + slice * K_TILE_VEC4S)
  for (int k_start = first_vec4; k_start < end_vec4; k_start += K_SLICES * K_TILE_VEC4S) {
    STAGE_A
    EACH(load, B_LOADS) b_tile[B_ROW(load)][item % BLOCK_VECTORS] = next_b[load];
    barrier(CLK_LOCAL_MEM_FENCE);
    FETCH_K_TILE(k_start + (K_SLICES + slice) * K_TILE_VEC4S)
    BEGIN_RUN
    #pragma {{ "nounroll" if is_lean else "unroll" }}
    for (int k = 0; k < K_TILE_VEC4S * 4; k++) {
      operand_vec inputs[TILE_ROWS / 4], weights[TILE_VECTORS];
      EACH(u, TILE_ROWS / 4) inputs[u] = a_tile[k][u * ITEMS_DOWN + down];
      EACH(v, TILE_VECTORS) weights[v] = b_tile[k][v * ITEMS_ACROSS + across];
      EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) MULTIPLY_ADD(run[r][v], COMPONENT(inputs[r / 4], r % 4), weights[v]);
    }
    END_RUN
    barrier(CLK_LOCAL_MEM_FENCE);
  }
#if K_SLICES > 1
  // The first slice adds the others' sums to its own, in a fixed order. The sums reuse the K-tiles' memory.
#define SUM_OF(other) k_tiles[(((other) - 1) * TILE_ROWS * TILE_VECTORS + r * TILE_VECTORS + v) * ITEMS + item]
  if (slice > 0) EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) SUM_OF(slice) = sum[r][v];
  barrier(CLK_LOCAL_MEM_FENCE);
  if (slice > 0) return;
  for (int other = 1; other < K_SLICES; other++) EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) sum[r][v] += SUM_OF(other);
#endif
  {{ product.finish_sums() }}
  {{ product.store_tile("first_row + (r / 4 * ITEMS_DOWN + down) * 4 + r % 4", "first_column + (v * ITEMS_ACROSS + across) * 4") }}
}
