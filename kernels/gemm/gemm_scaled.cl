{% include "microkernel.cl" %}
#define PER_LANE (32 / BITS)
#define LEAD 8
#define PARTS_LEAD 4

// A weight's bits are placed in the mantissa of a LARGE float. Subtracting that float and the zero point is exact.
#define PLACE(j) ((j) * BITS % 16)
#define LARGE(j) ((150 - PLACE(j)) << 23)
#define AS_FLOATS as_float{{ lanes }}
#define CENTRED(bits, j, zero) \
  (AS_FLOATS((j < PER_LANE / 2 ? bits : bits >> 16) & ((1 << BITS) - 1) << PLACE(j) | LARGE(j)) - (as_float(LARGE(j)) + zero))
#define LOAD_PART(part) \
  vec scale[TILE_VECTORS], zero[TILE_VECTORS]; \
  EACH_VECTOR { \
    const int at = block * scales_block + (part) * scales_k + v * LANES; \
    FETCH_NEAR(scales + (at + PARTS_LEAD * scales_k)); \
    {{ "FETCH_NEAR(zeros + (at + PARTS_LEAD * scales_k));" if has_zeros }} \
    scale[v] = scales_load(scales + at, 1, LANES); \
    zero[v] = {{ "zeros_load(zeros + at, 1, LANES)" if has_zeros else "1 << (BITS - 1)" }}; \
  }
#define EACH_PACKED_LANE(part) for (int at = (part) * PACKED_PART, end = min(at + PACKED_PART, PACKED_K); at < end; at++)
#define LOAD_BITS \
  ivec bits[TILE_VECTORS]; \
  EACH_VECTOR { \
    FETCH_NEAR(quantized + (block * quantized_block + (at + LEAD) * quantized_k + v * LANES)); \
    bits[v] = load_vector(quantized + (block * quantized_block + at * quantized_k + v * LANES)); \
  }

// A product of floats with 4-bit or 8-bit weights, PER_LANE of which are packed in each lane. Each of the PARTS of K
// has its own scales. A work-item computes ROWS_EACH rows of BLOCKS_EACH column blocks. It widens the weights as it
// multiplies, or, for many rows, first into a panel of its own.
KERNEL void gemm_scaled(PARAMETERS) {
  APPLY_OFFSETS
  const int first_block = get_global_id(0) * BLOCKS_EACH, end_block = min(first_block + BLOCKS_EACH, BLOCKS);
  const int first_row = get_global_id(1) * ROWS_EACH, end_row = min(first_row + ROWS_EACH, ROWS);
  const int batch = get_global_id(2), outer = batch / INNER, inner = batch % INNER;
  if (batch >= BATCHES) return;
  a += outer * a_outer + inner * a_inner;
{% if widens_first %}
  w += get_global_id(0) * w_worker + batch * w_batch;
{% endif %}

  for (int block = first_block; block < end_block; block++) {
{% if widens_first %}
    for (int part = 0; part < PARTS; part++) {
      LOAD_PART(part)
      EACH_PACKED_LANE(part) {
        LOAD_BITS
        EACH(j, PER_LANE) EACH_VECTOR
          store_vector(CENTRED(bits[v], j, zero[v]) * scale[v], w + ((at * PER_LANE + j) * PANEL + v * LANES));
      }
    }
{% endif %}
    for (int row = first_row; row < end_row; row += TILE_ROWS) {
      vec sum[TILE_ROWS][TILE_VECTORS];
      __global const float* rows[TILE_ROWS];
      EACH_ROW {
        rows[r] = a + min(row + r, ROWS - 1) * a_row;  // rows past the end repeat the last
        EACH_VECTOR sum[r][v] = 0.0f;
      }
{% if widens_first %}
      for (long k = 0; k < PACKED_K * PER_LANE; k++) STEP(sum, rows[r][k], w + k * PANEL)
{% else %}
      for (int part = 0; part < PARTS; part++) {
        vec unscaled[TILE_ROWS][TILE_VECTORS];
        EACH_ROW EACH_VECTOR unscaled[r][v] = 0.0f;
        LOAD_PART(part)
        EACH_PACKED_LANE(part) {
          LOAD_BITS
          EACH(j, PER_LANE) EACH_VECTOR {
            const vec weight = CENTRED(bits[v], j, zero[v]);
            EACH_ROW unscaled[r][v] += rows[r][at * PER_LANE + j] * weight;
          }
        }
        EACH_ROW EACH_VECTOR sum[r][v] += unscaled[r][v] * scale[v];
      }
{% endif %}
      EACH_ROW if (row + r < ROWS)
        EACH_VECTOR STORE(sum[r][v], outer, inner, row + r, block * PANEL + v * LANES)
    }
  }
}
