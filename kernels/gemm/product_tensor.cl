{% import "product.cl" as product with context %}
{{ product }}
#define WARPS_ACROSS (BLOCK_COLUMNS / WARP_COLUMNS)
#define ITEMS (BLOCK_ROWS / WARP_ROWS * WARPS_ACROSS * 32)
#define CHUNKS 4  // in a row of a K-tile. A chunk is 16 bytes, and so two vec4s of halves.
#define K_TILE_VEC4S (2 * CHUNKS)
#define A_LOADS ((BLOCK_ROWS * CHUNKS + ITEMS - 1) / ITEMS)
#define B_LOADS ((BLOCK_COLUMNS * CHUNKS + ITEMS - 1) / ITEMS)
#define LOADED(load) (item / CHUNKS + load * (ITEMS / CHUNKS))

#ifdef __NVPTX__
// Starts a copy to local memory. It reads nothing, and writes zeros, unless `is_inside`.
#define START_COPY(to, from, is_inside) __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" \
  :: "r"((uint)(size_t)(to)), "l"(from), "r"((is_inside) ? 16 : 0) : "memory")
#define END_STAGE __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define WAIT_FOR_ALL_BUT(stages) __asm__ volatile("cp.async.wait_group %0;" :: "n"(stages) : "memory")

// A warp adds the product of 16 x 16 inputs and 16 x 8 weights to its sums. A work-item gives four values along K of
// each of its two rows and of its one column. Which four does not matter, so long as they are the same in all three.
#define MMA(upper_sums, lower_sums, upper, lower, weights) { \
  float s0 = upper_sums.x, s1 = upper_sums.y, s2 = lower_sums.x, s3 = lower_sums.y; \
  __asm__("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 { %0,%1,%2,%3 }, { %4,%5,%6,%7 }, { %8,%9 }, { %0,%1,%2,%3 };" \
      : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3) \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(weights.x), "r"(weights.y)); \
  upper_sums = (float2)(s0, s1), lower_sums = (float2)(s2, s3); }

// The instruction leaves a work-item two neighbours out of 8 columns. It is given the columns 0, 1, 4, 5, ... of 16,
// and then 2, 3, 6, 7, ..., so that the work-item ends up with a vec4.
#define MULTIPLY(inputs, weights) { \
  uint4 own[TILE_ROWS]; \
  EACH(r, TILE_ROWS) own[r] = inputs[8 * r + quad][member]; \
  EACH(v, TILE_VECTORS) { \
    const uint4 left = weights[16 * v + quad / 2 * 4 + quad % 2][member]; \
    const uint4 right = weights[16 * v + quad / 2 * 4 + quad % 2 + 2][member]; \
    EACH(i, TILE_ROWS / 2) { \
      MMA(sum[2 * i][v].lo, sum[2 * i + 1][v].lo, own[2 * i].lo, own[2 * i + 1].lo, left.lo) \
      MMA(sum[2 * i][v].hi, sum[2 * i + 1][v].hi, own[2 * i].lo, own[2 * i + 1].lo, right.lo) \
    } \
    EACH(i, TILE_ROWS / 2) { \
      MMA(sum[2 * i][v].lo, sum[2 * i + 1][v].lo, own[2 * i].hi, own[2 * i + 1].hi, left.hi) \
      MMA(sum[2 * i][v].hi, sum[2 * i + 1][v].hi, own[2 * i].hi, own[2 * i + 1].hi, right.hi) \
    } \
  } }
#else
// The same in plain OpenCL C, with which other drivers and simulators can check the rest of the kernel.
#define START_COPY(to, from, is_inside) *(to) = (is_inside) ? *(__global const uint4*)(from) : (uint4)(0)
#define END_STAGE
#define WAIT_FOR_ALL_BUT(stages)
#define VEC4_OF(row) vload_half4(q, (__local const half*)(row))
#define MULTIPLY(inputs, weights) \
  for (int r = 0; r < TILE_ROWS; r++) for (int v = 0; v < TILE_VECTORS; v++) for (int q = 0; q < K_TILE_VEC4S; q++) \
    EACH(i, 4) sum[r][v] += LANE_NUMBERS != i ? (vec)(0.0f) \
      : (vec)(dot(VEC4_OF(inputs[8 * r + quad]), VEC4_OF(weights[16 * v + 4 * member + i])));
#endif

#define START_K_TILE(stage, k_start) { \
  const int q = (k_start) + item % CHUNKS * 2, tap_index = TAP_OF(q); \
  Place tap; \
  FIND_TAP(tap, tap_index) \
  EACH(load, A_LOADS) if (BLOCK_ROWS * CHUNKS >= ITEMS || LOADED(load) < BLOCK_ROWS) { \
    const bool is_inside = q < end_vec4 & IS_INSIDE(rows[load], tap); \
    const int offset = rows[load].offset + tap.offset + (q - tap_index * TAP_VEC4S) * 4; \
    START_COPY(&a_tiles[stage][LOADED(load)][item % CHUNKS], a + (is_inside ? offset : 0), is_inside); \
  } \
  EACH(load, B_LOADS) { \
    const int offset = min(first_column + LOADED(load), WIDTH - 1) * b_column + (q < end_vec4 ? q * 4 : 0); \
    START_COPY(&b_tiles[stage][LOADED(load)][item % CHUNKS], b + offset, q < end_vec4); \
  } \
  END_STAGE; }

// A work-group computes a block of the output, and each of its warps of 32 work-items a part of that. Both operands
// run along K. While one K-tile is multiplied, the next STAGES - 1 are on their way to local memory.
KERNEL __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void product_tensor(PARAMETERS) {
  APPLY_OFFSETS
  __local uint4 a_tiles[STAGES][BLOCK_ROWS][CHUNKS], b_tiles[STAGES][BLOCK_COLUMNS][CHUNKS];
  const int item = get_local_id(0), warp = item / 32, quad = item % 32 / 4, member = item % 4;
  const int warp_row = warp / WARPS_ACROSS * WARP_ROWS, warp_column = warp % WARPS_ACROSS * WARP_COLUMNS;
  const int block = get_group_id(0), first_row = block / BLOCKS_ACROSS * BLOCK_ROWS;
  const int first_column = block % BLOCKS_ACROSS * BLOCK_COLUMNS;
  {{ product.enter_product() }}

  Place rows[A_LOADS];
  EACH(load, A_LOADS) FIND_ROW(rows[load], first_row + LOADED(load))
  vec sum[TILE_ROWS][TILE_VECTORS];
  EACH(r, TILE_ROWS) EACH(v, TILE_VECTORS) sum[r][v] = 0.0f;

  EACH(stage, STAGES - 1) START_K_TILE(stage, first_vec4 + stage * K_TILE_VEC4S)
  int current = 0, spare = STAGES - 1;
  for (int k_start = first_vec4; k_start < end_vec4; k_start += K_TILE_VEC4S) {
    WAIT_FOR_ALL_BUT(STAGES - 2);
    barrier(CLK_LOCAL_MEM_FENCE);
    START_K_TILE(spare, k_start + (STAGES - 1) * K_TILE_VEC4S)
    MULTIPLY((a_tiles[current] + warp_row), (b_tiles[current] + warp_column))
    spare = current;
    current = current + 1 < STAGES ? current + 1 : 0;
  }
  WAIT_FOR_ALL_BUT(0);  // the copies past the end of K must not outlive the work-group
  {{ product.store_tile("first_row + warp_row + 8 * r + quad", "first_column + warp_column + 16 * v + 4 * member") }}
}
