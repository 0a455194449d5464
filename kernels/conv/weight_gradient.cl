{% include "prefetch.cl" %}

#define PANEL (TILE_VECTORS * LANES)
#define EACH_ROW EACH(r, TILE_ROWS)
#define EACH_VECTOR EACH(v, TILE_VECTORS)
#define LOCATE(pixel) \
  int ow = (pixel) % OUT_W, oh = (pixel) / OUT_W % OUT_H, od = (pixel) / OUT_W / OUT_H % OUT_D; \
  int n = (pixel) / OUT_W / OUT_H / OUT_D;
#define ADVANCE if (++ow == OUT_W) { ow = 0; if (++oh == OUT_H) { oh = 0; if (++od == OUT_D) od = 0, n++; } }
#define CORNER (n * x_n + od * STRIDE_D * x_d + oh * STRIDE_H * x_h + ow * STRIDE_W * x_w)
#define GRADIENT(v) (channel + (v) * LANES < WIDTH \
  ? LOAD(dy, dy + (n * dy_n + od * dy_d + oh * dy_h + ow * dy_w), 1, channel + (v) * LANES) : (vec)(0.0f))

// The gradient of a convolution's weights. x is already padded, and a row is one input channel of one tap.
// A work-item takes ROWS_EACH rows of one block of output channels, over one part of the pixels. It adds to that
// part's sums after each CHUNK of pixels.
KERNEL void weight_gradient(PARAMETERS) {
  APPLY_OFFSETS
  const int block = get_global_id(0), first_row = get_global_id(1) * ROWS_EACH, part = get_global_id(2);
  if (block >= BLOCKS || first_row >= ROWS || part >= PARTS) return;
  const int group = block / GROUP_BLOCKS, channel = block % GROUP_BLOCKS * PANEL;
  const int first = part * PIXELS_EACH, end = min(first + PIXELS_EACH, PIXELS);
  x += group * GROUP_INPUTS;
  dy += group * WIDTH;
  sums += part * sums_part + group * sums_group;

  for (int start = first; start == first || start < end; start += CHUNK) {
    const int count = min(CHUNK, end - start);
{% if packs %}
    // All rows read the same pixels, so their places and gradients are gathered once.
    __global float* own = w + (part * BLOCKS + block) * w_item;
    int corners[CHUNK];
    LOCATE(start)
    for (int k = 0; k < count; k++) {
      corners[k] = CORNER;
      EACH_VECTOR store_vector(GRADIENT(v), own + k * PANEL + v * LANES);
      ADVANCE
    }
{% endif %}
    int input = first_row % GROUP_INPUTS, tap = first_row / GROUP_INPUTS;
    for (int row = first_row; row < min(first_row + ROWS_EACH, ROWS); row += TILE_ROWS) {
      vec sum[TILE_ROWS][TILE_VECTORS];
      __global const float* rows[TILE_ROWS];
      EACH_ROW {
        rows[r] = x + (tap / (TAPS_W * TAPS_H) * DILATION_D * x_d + tap / TAPS_W % TAPS_H * DILATION_H * x_h
                       + tap % TAPS_W * DILATION_W * x_w + input);
        if (row + r + 1 < ROWS && ++input == GROUP_INPUTS) input = 0, tap++;  // rows past the end repeat the last
        EACH_VECTOR sum[r][v] = 0.0f;
      }
{% if not packs %}
      LOCATE(start)
{% endif %}
      for (long k = 0; k < count; k++) {
        vec gradient[TILE_VECTORS];
{% if packs %}
        const long corner = corners[k];
        EACH_VECTOR gradient[v] = load_vector(own + k * PANEL + v * LANES);
        FETCH_NEAR(rows[TILE_ROWS - 1] + corner + 16);
{% else %}
        const int corner = CORNER;
        EACH_VECTOR gradient[v] = GRADIENT(v);
        ADVANCE
{% endif %}
        EACH_ROW {
          const vec value = (vec)(rows[r][corner]);
          EACH_VECTOR sum[r][v] += value * gradient[v];
        }
      }
      EACH_ROW if (row + r < ROWS) EACH_VECTOR if (channel + v * LANES < WIDTH) {
        __global float* total = sums + (row + r) * sums_row;
        if (start > first) sum[r][v] += LOAD(sums, total, 1, channel + v * LANES);
        STORE_AT(sums, sum[r][v], total, channel + v * LANES);
      }
    }
  }
}
