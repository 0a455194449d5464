// The inner loop of the CPU's products and convolutions. A work-item holds a tile of TILE_ROWS by PANEL sums.
// Every loop over the tile is unrolled, which keeps it in registers.
#define PANEL (TILE_VECTORS * LANES)
#define EACH_ROW EACH(r, TILE_ROWS)
#define EACH_VECTOR EACH(v, TILE_VECTORS)

{% include "prefetch.cl" %}

// One step: sum[r] += INPUT(r) * the next weights, which lie in w.
#define STEP(sum, INPUT, weights) { \
  operand_vec weight[TILE_VECTORS]; \
  EACH_VECTOR weight[v] = w_load((weights) + v * LANES, 1, LANES); \
  EACH_ROW { \
    const operand_vec input = (operand_vec)(INPUT); \
    EACH_VECTOR MULTIPLY_ADD(sum[r][v], input, weight[v]); \
  } }

// sum[r] += the dot products of `length` inputs at rows[r] with the weights, which are `pitch` apart.
// Weights come from memory once and from cache for each further tile, so those tiles fetch the next
// weights meanwhile: `pace` floats a step, from `ahead` on.
#define ACCUMULATE(sum, rows, weights, pitch, length, ahead, pace) \
  for (long k = 0; k < length; k++, weights += pitch, ahead += pace) { \
    FETCH(ahead); \
    STEP(sum, rows[r][k], weights) \
  }

// Runs the statement for each sum of a tile whose first column is `first`, with `column` and `lane_count` set. It tests
// the width once for all rows, so that the compiler can share their constants and overlap their work.
#define EACH_SUM(width, tail, first, statement) \
  EACH_VECTOR { \
    const int column = (first) + v * LANES; \
    WITH_LANE_COUNT(width, tail, column, EACH_ROW statement) \
  }

// The last tile of `count` rows moves back so that it is full, if there are known to be enough. Otherwise its rows past
// the end repeat the last. Computing and storing a row twice is cheaper than a test of each.
#define FIRST_ROW(has_enough, next, count) (has_enough ? min(next, (count) - TILE_ROWS) : (next))
#define ROW_IN_TILE(has_enough, first, count) (has_enough ? r : min(r, (count) - 1 - (first)))

// SUM_EACH takes LANES vectors, and leaves the sum of vector i in lane i of the first. It adds neighbouring lanes.
#define EVENS(a, b) (vec)((a).even, (b).even)
#define ODDS(a, b) (vec)((a).odd, (b).odd)
#define SUM_EACH(vectors) \
  EACH(level, {{ lanes.bit_length() - 1 }}) EACH(i, LANES / 2) if (i < LANES / 2 >> level) \
    vectors[i] = EVENS(vectors[2 * i], vectors[2 * i + 1]) + ODDS(vectors[2 * i], vectors[2 * i + 1]);

// The floats to prefetch in each step, so that the next weights arrive while `rows` rows use the current ones.
// Prefetching faster would stall on memory.
#define PACE(rows) min((PANEL * TILE_ROWS - 1) / max(rows, TILE_ROWS) + 1, 16)

