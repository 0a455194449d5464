{% include "microkernel.cl" %}
{% import "depthwise_tile.cl" as depthwise with context %}
{% import "projection.cl" as projection with context %}
{{ depthwise }}
#define REACH ((TAPS_H - 1) * DILATION_H + 1)
// The line `top` lies in the ring's slot `top_slot`.
#define SLOT(ih) (top_slot + (ih) - top - (top_slot + (ih) - top >= RING_LINES ? RING_LINES : 0))
#define RING_LINE(ih) (ring + SLOT(ih) * (IN_W * PANEL))
{% if dot %}
// The ring holds quantized values as floats, rounded and less their zero point.
#define IN_RING(value) ((value) + 0x1.8p23f - (0x1.8p23f + RING_ZERO))
{% else %}
#define IN_RING(value) (value)
{% endif %}

// A pointwise convolution that expands the channels, a depthwise one, and perhaps a pointwise projection.
// A work-item takes LINES_EACH lines of the output, CHUNK_LINES at a time, and PANELS_EACH panels of the expanded
// channels. For each panel it expands the input lines that the chunk adds into a ring, and filters them from there. So
// the expanded tensor never leaves the cache.
KERNEL void conv_expanded(PARAMETERS) {
  APPLY_OFFSETS
  const int start_line = get_global_id(0) * LINES_EACH, end_line = min(start_line + LINES_EACH, BATCH * OUT_H);
  const int first_panel = get_global_id(1) * PANELS_EACH, end_panel = min(first_panel + PANELS_EACH, PANELS);
  if (start_line >= end_line || first_panel >= end_panel) return;
  rings += get_global_id(0) * rings_lines + get_global_id(1) * rings_panels;
{% if projects %}
  filtered += get_global_id(0) * filtered_worker;
{% endif %}

  for (int first_line = start_line, lines, top_slot; first_line < end_line; first_line += lines) {
    const int n = first_line / OUT_H, first_oh = first_line % OUT_H, top = first_oh * STRIDE_H - PAD_H;
    const bool is_fresh = first_line == start_line || first_oh == 0;
    top_slot = is_fresh ? 0 : (top_slot + lines * STRIDE_H) % RING_LINES;
    lines = min(CHUNK_LINES, min(end_line - first_line, OUT_H - first_oh));
    const int first_ih = max(top + (is_fresh ? 0 : max(REACH - STRIDE_H, 0)), 0);
    const int end_ih = min(top + (lines - 1) * STRIDE_H + REACH, IN_H);

    for (int panel = first_panel; panel < end_panel; panel++) {
      __global float* ring = rings + (RINGS > 1 ? panel - first_panel : 0) * (RING_LINES * IN_W * PANEL);
      __global const w_type* ahead = w + min(panel + 1, PANELS - 1) * INPUTS * PANEL;
      const long pace = PACE((end_ih - first_ih) * IN_W);
      // The new lines are one run of pixels, or two where they pass the ring's end.
      for (int ih = first_ih, run_lines; ih < end_ih; ih += run_lines) {
        run_lines = min(end_ih - ih, RING_LINES - SLOT(ih));
        const int first_input = (n * IN_H + ih) * IN_W, inputs = run_lines * IN_W;
        __global float* run = RING_LINE(ih);
        for (int next = 0; next < inputs; next += TILE_ROWS) {
          const int pixel = FIRST_ROW(FULL_EXPANDING, next, inputs);
#define ROW ROW_IN_TILE(FULL_EXPANDING, pixel, inputs)
          operand_vec sum[TILE_ROWS][TILE_VECTORS];
          __global const operand* rows[TILE_ROWS];
          EACH_ROW {
            rows[r] = x + (first_input + pixel) * x_pixel + ROW * x_pixel;
            EACH_VECTOR sum[r][v] = START(panel * PANEL + v * LANES);
          }
          __global const w_type* weights = w + panel * INPUTS * PANEL;
          ACCUMULATE(sum, rows, weights, PANEL, INPUTS, ahead, pace)
          EACH_SUM(EXPANDED_WIDTH, EXPANDED_TAIL, panel * PANEL, {
            vec expanded = convert_vec(sum[r][v]);
            FINISH_EXPANDED_LANES(lane_count, expanded, first_input + pixel + ROW, column)
            store_vector(IN_RING(expanded), run + pixel * PANEL + (ROW * PANEL + v * LANES));
          })
        }
      }

      const int od = 0, end_channel = min((panel + 1) * PANEL, INNER_WIDTH);
      for (int oh = first_oh; oh < first_oh + lines; oh++) {
{% call depthwise.filter_line("panel * PANEL", "end_channel", from_ring=true) %}
  {% if projects %}
        FINISH_INNER_LANES(lane_count, sum[p], n, od, oh, ow + p, c)
        {{ projection.keep("sum[p]", "(oh - first_oh) * OUT_W + ow + p") }}
  {% else %}
        STORE_LANES(lane_count, sum[p], n, od, oh, ow + p, c)
  {% endif %}
{% endcall %}
      }
    }
{% if projects %}

    const int pixels = lines * OUT_W;
{{ projection.project("first_line * OUT_W") }}
{% endif %}
  }
}
