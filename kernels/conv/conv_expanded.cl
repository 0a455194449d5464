{% include "microkernel.cl" %}
{% import "depthwise_tile.cl" as depthwise with context %}
{% import "projection.cl" as projection with context %}
{{ depthwise }}
#define REACH ((TAPS_H - 1) * DILATION_H + 1)
{% if dot %}
// The ring holds quantized values as floats, rounded and less their zero point. So zeros pad them too.
#define IN_RING(value) ((value) + 0x1.8p23f - (0x1.8p23f + RING_ZERO))
{% else %}
#define IN_RING(value) (value)
{% endif %}

// A pointwise convolution that expands the channels, a depthwise one, and perhaps a pointwise projection.
// A work-item takes LINES_EACH lines of the output, CHUNK_LINES at a time, and PANELS_EACH panels of the expanded
// channels. For each panel it expands the input lines that the chunk adds into a ring, which has zeros at both ends of
// each line, and filters them from there. So the expanded tensor never leaves the cache.
KERNEL void conv_expanded(PARAMETERS) {
  APPLY_OFFSETS
  const int start_line = get_global_id(0) * LINES_EACH, end_line = min(start_line + LINES_EACH, BATCH * OUT_H);
  const int first_panel = get_global_id(1) * PANELS_EACH, end_panel = min(first_panel + PANELS_EACH, PANELS);
  if (start_line >= end_line || first_panel >= end_panel) return;
  rings += get_global_id(0) * rings_lines + get_global_id(1) * rings_panels;
{% if projects %}
  filtered += get_global_id(0) * filtered_worker;
{% endif %}
  const int line_floats = PITCH * PANEL, ring_floats = RING_LINES * line_floats;
  for (__global float* line = rings; line < rings + RINGS * ring_floats; line += line_floats) {
    for (int i = 0; i < PAD_W * PANEL; i += LANES) store_vector((vec)(0.0f), line + i);
    for (int i = (PAD_W + IN_W) * PANEL; i < line_floats; i += LANES) store_vector((vec)(0.0f), line + i);
  }

  for (int first_line = start_line, lines; first_line < end_line; first_line += lines) {
    const int n = first_line / OUT_H, first_oh = first_line % OUT_H, top = first_oh * STRIDE_H - PAD_H;
    lines = min(CHUNK_LINES, min(end_line - first_line, OUT_H - first_oh));
    const int kept = first_line == start_line || first_oh == 0 ? 0 : max(REACH - STRIDE_H, 0);
    const int first_ih = max(top + kept, 0), end_ih = min(top + (lines - 1) * STRIDE_H + REACH, IN_H);
    const int first_input = (n * IN_H + first_ih) * IN_W, end_input = (n * IN_H + end_ih) * IN_W;
    const int first_slot = first_ih % RING_LINES, top_slot = (top + PAD_H * RING_LINES) % RING_LINES;

    for (int panel = first_panel; panel < end_panel; panel++) {
      __global float* ring = rings + (RINGS > 1 ? panel - first_panel : 0) * ring_floats;
      __global const w_type* ahead = w + min(panel + 1, PANELS - 1) * INPUTS * PANEL;
      __global float* to = ring + (first_slot * line_floats + PAD_W * PANEL);
      for (int pixel = first_input, tile = 0, left = IN_W; pixel < end_input; pixel += TILE_ROWS, tile++) {
        operand_vec sum[TILE_ROWS][TILE_VECTORS];
        __global const operand* rows[TILE_ROWS];
        EACH_ROW {
          rows[r] = x + min(pixel + r, end_input - 1) * x_pixel;
          EACH_VECTOR sum[r][v] = START(panel * PANEL + v * LANES);
        }
        __global const w_type* weights = w + panel * INPUTS * PANEL;
        const long pace = PACE(end_input - first_input);
        ACCUMULATE(sum, rows, weights, PANEL, INPUTS, ahead, pace)
        vec expanded[TILE_ROWS][TILE_VECTORS];
        EACH_VECTOR EACH_ROW {
          expanded[r][v] = convert_vec(sum[r][v]);
          FINISH_EXPANDED(expanded[r][v], min(pixel + r, end_input - 1), panel * PANEL + v * LANES)
        }
        EACH_ROW if (pixel + r < end_input) {
          EACH_VECTOR store_vector(IN_RING(expanded[r][v]), to + v * LANES);
          to += PANEL;
          if (--left == 0) {
            left = IN_W, to += line_floats - IN_W * PANEL;
            if (to >= ring + ring_floats) to -= ring_floats;
          }
        }
      }

      for (int index = 0; index < lines; index++)
        for (int c = panel * PANEL; c < min((panel + 1) * PANEL, INNER_WIDTH); c += LANES)
          for (int ow = 0; ow < OUT_W; ow += TILE_PIXELS) {
            const int oh = first_oh + index;
            vec sum[TILE_PIXELS];
            EACH_PIXEL sum[p] = 0.0f;
            #pragma nounroll
            for (int kh = 0; kh < TAPS_H; kh++) {
              const int below = index * STRIDE_H + kh * DILATION_H;
              if ((uint)(top + below) >= IN_H) continue;
              const int slot = top_slot + below - (top_slot + below >= RING_LINES ? RING_LINES : 0);
              __global const float* line = ring + (slot * line_floats + (ow * STRIDE_W - panel) * PANEL + c);
{{ depthwise.line_of_taps("kh", "const vec input = load_vector(line + i * PANEL);") }}
            }
            EACH_PIXEL if (ow + p < OUT_W) {
{% if projects %}
              FINISH_INNER(sum[p], n, 0, oh, ow + p, c)
              {{ projection.keep("sum[p]", "index * OUT_W + ow + p") }}
{% else %}
              STORE(sum[p], n, 0, oh, ow + p, c)
{% endif %}
            }
          }
    }
{% if projects %}

    const int pixels = lines * OUT_W;
{{ projection.project("first_line * OUT_W") }}
{% endif %}
  }
}
