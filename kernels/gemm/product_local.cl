{% import "product.cl" as product with context %}
{{ product }}
#define ITEMS_DOWN (BLOCK_ROWS / TILE_ROWS)
#define ITEMS_ACROSS (BLOCK_VECTORS / TILE_VECTORS)
#define ITEMS (ITEMS_DOWN * ITEMS_ACROSS)
#define A_PITCH (BLOCK_ROWS / 4 + 1)  // a's slab is transposed, and the spare quad spreads those writes over the banks
#define TEAM_WORDS (SLAB_QUADS * 4 * (A_PITCH + BLOCK_VECTORS))
#define A_LOADS (BLOCK_ROWS * SLAB_QUADS / ITEMS)
#define B_LOADS (BLOCK_VECTORS * SLAB_QUADS * 4 / ITEMS)

// Neighbouring work-items load neighbouring quads: along the depth of a, and along the columns of b.
#define A_ROW(load) (item / SLAB_QUADS + load * (ITEMS / SLAB_QUADS))
#define B_ROW(load) (item / BLOCK_VECTORS + load * (ITEMS / BLOCK_VECTORS))
#define FETCH_SLAB(slab) { \
  const int q = (slab) + item % SLAB_QUADS, tap_index = TAP_OF(q); \
  Place tap; \
  FIND_TAP(tap, tap_index) \
  EACH(load, A_LOADS) next_a[load] = q < end_quad ? LOAD_A(rows[load], tap, (q - tap_index * TAP_QUADS) * 4) : (words)(0); \
  EACH(load, B_LOADS) { \
    const int k = (slab) * 4 + B_ROW(load); \
    next_b[load] = k < end_quad * 4 ? LOAD_B(k, first_column + item % BLOCK_VECTORS * 4) : (words)(0); \
  } }

// A work-group computes a block of the output. It brings a and b through local memory a slab of the depth at a
// time, and fetches the next slab into registers while it multiplies. Each work-item sums a tile whose quads
// are spread over the block, so that neighbours read neighbouring banks. Several TEAMS take the slabs in turn.
KERNEL __attribute__((reqd_work_group_size(ITEMS * TEAMS, 1, 1))) void product_local(PARAMETERS) {
  APPLY_OFFSETS
  __local words slabs[TEAMS * TEAM_WORDS];
  const int team = TEAMS > 1 ? get_local_id(0) / ITEMS : 0, item = get_local_id(0) - team * ITEMS;
  // As rows, since flat indices take a compiler more registers.
  __local words (*a_slab)[A_PITCH] = (__local words (*)[A_PITCH])(slabs + team * TEAM_WORDS);
  __local words (*b_slab)[BLOCK_VECTORS] = (__local words (*)[BLOCK_VECTORS])(a_slab + SLAB_QUADS * 4);
  const int down = item / ITEMS_ACROSS, across = item % ITEMS_ACROSS;
  const int block = get_group_id(0), first_row = block / BLOCKS_ACROSS * BLOCK_ROWS;
  const int first_column = block % BLOCKS_ACROSS * BLOCK_VECTORS * 4;
  {{ product.enter_product() }}

  Place rows[A_LOADS];
  EACH(load, A_LOADS) FIND_ROW(rows[load], first_row + A_ROW(load))
  words sum[TILE_ROWS][TILE_VECTORS], next_a[A_LOADS], next_b[B_LOADS];
  EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) sum[r][v] = 0;

  FETCH_SLAB(first_quad + team * SLAB_QUADS)
  for (int slab = first_quad; slab < end_quad; slab += TEAMS * SLAB_QUADS) {
    EACH(load, A_LOADS) EACH(i, 4)
      ((__local word*)a_slab[item % SLAB_QUADS * 4 + i])[A_ROW(load)] = COMPONENT(next_a[load], i);
    EACH(load, B_LOADS) b_slab[B_ROW(load)][item % BLOCK_VECTORS] = next_b[load];
    barrier(CLK_LOCAL_MEM_FENCE);
    FETCH_SLAB(slab + (TEAMS + team) * SLAB_QUADS)
    #pragma {{ "nounroll" if is_lean else "unroll" }}
    for (int k = 0; k < SLAB_QUADS * 4; k++) {
      words inputs[TILE_ROWS / 4], weights[TILE_VECTORS];
      EACH(u, TILE_ROWS / 4) inputs[u] = a_slab[k][u * ITEMS_DOWN + down];
      EACH(v, TILE_VECTORS) weights[v] = b_slab[k][v * ITEMS_ACROSS + across];
      EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) MULTIPLY_ADD(sum[r][v], COMPONENT(inputs[r / 4], r % 4), weights[v]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
#if TEAMS > 1
  // The first team adds the others' sums to its own, in a fixed order. They fit where the slabs were.
#define SUM_OF(other) slabs[(((other) - 1) * TILE_ROWS * TILE_VECTORS + r * TILE_VECTORS + v) * ITEMS + item]
  if (team > 0) EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) SUM_OF(team) = sum[r][v];
  barrier(CLK_LOCAL_MEM_FENCE);
  if (team > 0) return;
  for (int other = 1; other < TEAMS; other++) EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) sum[r][v] += SUM_OF(other);
#endif
  {{ product.store_tile("first_row + (r / 4 * ITEMS_DOWN + down) * 4 + r % 4", "first_column + (v * ITEMS_ACROSS + across) * 4") }}
}
