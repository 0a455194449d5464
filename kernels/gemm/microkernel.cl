// A tile of TILE_ROWS by PANEL sums. Every loop over it is unrolled, which keeps it in registers.
#define PANEL (TILE_VECTORS * LANES)
#define EACH_ROW EACH(r, TILE_ROWS)
#define EACH_VECTOR EACH(v, TILE_VECTORS)

{% include "prefetch.cl" %}

// One step: sum[r] += INPUT(r) * the next weights, which lie in w.
#define STEP(sum, INPUT, weights) { \
  words weight[TILE_VECTORS]; \
  EACH_VECTOR weight[v] = w_load((weights) + v * LANES, 1, LANES); \
  EACH_ROW { \
    const words input = (words)(INPUT); \
    EACH_VECTOR MULTIPLY_ADD(sum[r][v], input, weight[v]); \
  } }

// sum[r] += the dot products of `depth` inputs at rows[r] with the weights, which are `pitch` apart.
// Weights come from memory once and from cache for each further tile, so those tiles fetch the next
// weights meanwhile: `pace` floats a step, from `ahead` on.
#define ACCUMULATE(sum, rows, weights, pitch, depth, ahead, pace) \
  for (long k = 0; k < depth; k++, weights += pitch, ahead += pace) { \
    FETCH(ahead); \
    STEP(sum, rows[r][k], weights) \
  }

// Of LANES vectors, the first becomes their sums, by adding neighbouring lanes again and again.
#define EVENS(a, b) (vec)((a).even, (b).even)
#define ODDS(a, b) (vec)((a).odd, (b).odd)
#define SUM_EACH(vectors) \
  EACH(turn, {{ lanes.bit_length() - 1 }}) EACH(i, LANES / 2) if (i < LANES / 2 >> turn) \
    vectors[i] = EVENS(vectors[2 * i], vectors[2 * i + 1]) + ODDS(vectors[2 * i], vectors[2 * i + 1]);

// The pace at which so many rows, which use the same weights, fetch as many again. Faster, they would wait for memory.
#define PACE(rows) min((PANEL * TILE_ROWS - 1) / max(rows, TILE_ROWS) + 1, 16)

