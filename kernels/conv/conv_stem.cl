{% include "microkernel.cl" %}
// A convolution with few input channels, such as a network's first.
// A work-item computes LINES_EACH lines of the output. It keeps the REACH input lines that one of them reads in a
// ring of its own, by channel and with zeros around. A tile is pixels of one line, so all its inputs lie at fixed
// distances from one pointer, and nothing is checked in the loop.
#define REACH ((TAPS_H - 1) * DILATION_H + 1)
#define RING_LINE(padded_row, c) (ring + ((uint)(padded_row) % REACH * INPUTS + (c)) * PITCH)

// PIXELS loads `count` pixels in the form that the ring holds. With integers, a lane packs all of a pixel's channels.
{% if dot %}
#define CHANNEL(index, count, c) (c < CHANNELS ? convert_ivec(x_load(x + ((index) + c * x_c), x_w, count)) + SHIFT << 8 * c : 0)
#define PIXELS(index, count) (CHANNEL(index, count, 0) | CHANNEL(index, count, 1) | CHANNEL(index, count, 2) | CHANNEL(index, count, 3))
{% else %}
#define PIXELS(index, count) (x_load(x + (index), x_w, count){{ " - (float)ZERO" if integers }})
{% endif %}

KERNEL void conv_stem(PARAMETERS) {
  APPLY_OFFSETS
  const int first_line = get_global_id(0) * LINES_EACH, end_line = min(first_line + LINES_EACH, BATCH * OUT_H);
  ring += get_global_id(0) * ring_worker;
  for (int line = first_line; line < end_line; line++) {
    const int n = line / OUT_H, oh = line % OUT_H, top = oh * STRIDE_H;
    const int kept = line == first_line || oh == 0 ? 0 : max(REACH - STRIDE_H, 0);
    for (int row = top + kept; row < top + REACH; row++)
      for (int c = 0; c < INPUTS; c++) {
        __global operand* padded = RING_LINE(row, c);
        const bool is_inside = (uint)(row - PAD_H) < IN_H;
        if (!is_inside || line == first_line)  // the first line fills the whole ring, and its ends stay padded
          for (int i = 0; i < PITCH; i += LANES) store_vector((operand_vec)(PADDING), padded + i);
        if (!is_inside) continue;
        const int start = n * x_n + c * x_c + (row - PAD_H) * x_h - PAD_W * x_w, end = min(PAD_W + IN_W, PITCH);
        int i = max(PAD_W, 0);
        for (; i + LANES <= end; i += LANES) {
          FETCH(x + (start + i * x_w) + STRIDE_H * x_h);  // for the next line
          store_vector(PIXELS(start + i * x_w, LANES), padded + i);
        }
        for (; i < end; i++) padded[i] = PIXELS(start + i * x_w, 1).s0;
      }

    __global const operand* lines[TAPS_H];
    for (int kh = 0; kh < TAPS_H; kh++) lines[kh] = RING_LINE(top + kh * DILATION_H, 0);
    for (int channel = 0; channel < WIDTH; channel += PANEL)
      for (int next = 0; next < OUT_W; next += TILE_ROWS) {
        const int ow = FIRST_ROW(FULL_TILES, next, OUT_W);
        operand_vec sum[TILE_ROWS][TILE_VECTORS];
        EACH_ROW EACH_VECTOR sum[r][v] = START(channel + v * LANES);
        __global const w_type* weights = w + channel * (INPUTS * TAPS_H * TAPS_W);
        #pragma nounroll
        for (int c = 0; c < INPUTS; c++)
          #pragma nounroll
          for (int kh = 0; kh < TAPS_H; kh++) {
            __global const operand* pixels = lines[kh] + (c * PITCH + ow * STRIDE_W);
            #pragma {{ "unroll" if unrolls_taps else "nounroll" }}
            for (int kw = 0; kw < TAPS_W; kw++, pixels += DILATION_W, weights += PANEL)
              STEP(sum, pixels[r * STRIDE_W], weights)
          }
        EACH_SUM(WIDTH, TAIL, channel,
                 if (FULL_TILES || ow + r < OUT_W) STORE_LANES(lane_count, sum[r][v], n, 0, oh, ow + r, column))
      }
  }
}
