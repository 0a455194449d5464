// A tile of TILE_ROWS by PANEL sums. Every loop over it is unrolled, which keeps it in registers.
#define PANEL (TILE_VECTORS * LANES)
#define EACH_ROW _Pragma("unroll") for (int r = 0; r < TILE_ROWS; r++)
#define EACH_VECTOR _Pragma("unroll") for (int v = 0; v < TILE_VECTORS; v++)

// sum[r] += the dot products of `depth` inputs at rows[r] with the weights, which are `pitch` apart.
#define ACCUMULATE(sum, rows, weights, pitch, depth) \
  for (long k = 0; k < depth; k++, weights += pitch) { \
    vec weight[TILE_VECTORS]; \
    EACH_VECTOR weight[v] = load_vector(weights + v * LANES); \
    EACH_ROW { \
      const vec input = (vec)(rows[r][k]); \
      EACH_VECTOR sum[r][v] += input * weight[v]; \
    } \
  }

