// The depthwise filter that several kernels share. A work-item sums TILE_PIXELS pixels of one vector of channels.
#define EACH_PIXEL EACH(p, TILE_PIXELS)
#define TILE_SPAN ((TILE_PIXELS - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1)
// A whole tile checks only its first EDGE_BEFORE and its last EDGE_AFTER inputs for the padding.
#define TAKES_WHOLE_TILES (OUT_W >= TILE_PIXELS && PAD_W <= EDGE_BEFORE && \
                           (OUT_W - TILE_PIXELS) * STRIDE_W + TILE_SPAN - PAD_W - IN_W <= EDGE_AFTER)
{% if turns > 1 %}
// A group of several channels takes a turn for each. In a turn, each lane filters its own input channel for one of the
// group's outputs. Between turns the sums move on by one lane within their group, and so each meets every input.
#define MOVED_ON(sums) (sums).s{% for lane in range(lanes) %}{{ "%x" % (lane - lane % turns + (lane - 1) % turns) }}{% endfor %}

{% endif %}

{# Sets sum[TILE_PIXELS] for the pixels from (n, od, oh, ow) and the vector of channels at c. `count` is its number of lanes,
   if the tile is whole, and otherwise every load is checked. The input is `x`, or else `ring`. #}
{% macro filter_tile(count, from_ring) %}
        vec sum[TILE_PIXELS];
        EACH_PIXEL sum[p] = 0.0f;
        const int left = ow * STRIDE_W - PAD_W;
        #pragma nounroll
        for (int turn = 0; turn < {{ turns }}; turn++) {
  {% if turns > 1 %}
          EACH_PIXEL sum[p] = MOVED_ON(sum[p]);
  {% endif %}
          for (int kd = 0; kd < TAPS_D; kd++)
            #pragma {{ "nounroll" if on_cpu else "unroll" }}
            for (int kh = 0; kh < TAPS_H; kh++) {
              const int id = od * STRIDE_D + kd * DILATION_D - PAD_D, ih = oh * STRIDE_H + kh * DILATION_H - PAD_H;
              if ((uint)id >= IN_D || (uint)ih >= IN_H) continue;
              __global const filters_type* taps =
                  filters + (c * FILTER_CHANNEL + ((turn * TAPS_D + kd) * TAPS_H + kh) * TAPS_W * FILTER_TAP);
              vec tap[TAPS_W];
              EACH(kw, TAPS_W) tap[kw] = filters_load(taps + kw * FILTER_TAP, 1, LANES);
  {% if from_ring %}
              __global const float* line = RING_LINE(ih) + ((left - panel) * PANEL + c);
  {% else %}
              __global const x_type* line = x + (n * x_n + id * x_d + ih * x_h + left * x_w);
  {% endif %}
              // Each input is loaded once, and added to every pixel whose window holds it.
              EACH(i, TILE_SPAN) {
                if (i) line += {{ "PANEL" if from_ring else "x_w" }};
                if ({{ "(i < EDGE_BEFORE || i >= TILE_SPAN - EDGE_AFTER) && " if count }}(uint)(left + i) >= IN_W) continue;
  {% if from_ring %}
                const vec input = load_vector(line);
  {% else %}
                const vec input = {{ "x_load(line + c, 1, %s)" % count if count else "LOAD_OF(x, line, 1, c, INNER_WIDTH, INNER_TAIL)" }}{{ " - (float)ZERO" if integers }};
  {% endif %}
                EACH_PIXEL {
                  const int reach = i - p * STRIDE_W;
                  if (reach >= 0 && reach % DILATION_W == 0 && reach / DILATION_W < TAPS_W)
                    sum[p] += input * tap[reach / DILATION_W];
                }
              }
            }
        }
{% endmacro %}

{# Filters a range of the channels of a range of the line at (n, od, oh). The caller's block takes sum[p], which is for
   the pixel ow + p and the `lane_count` channels from c on. In a line that is long enough, the last tile moves back so
   that it is whole. #}
{% macro filter_line(first_channel, end_channel, first_pixel=0, end_pixel="OUT_W", from_ring=false) %}
  {% if has_whole_tiles %}
    for (int next = {{ first_pixel }}; {{ "TAKES_WHOLE_TILES && " if has_checked_tiles }}next < {{ end_pixel }}; next += TILE_PIXELS) {
      const int ow = min(next, OUT_W - TILE_PIXELS);
      int c = {{ first_channel }};
    {% for opening, count in (("for (; c + LANES <= %s; c += LANES)", "LANES"), ("if (INNER_TAIL != 0 && c < %s)", "INNER_TAIL")) %}
      {{ opening % end_channel }} {
{{ filter_tile(count, from_ring) }}
        const int lane_count = {{ count }};
        EACH_PIXEL { {{ caller() | trim }} }
      }
    {% endfor %}
    }
  {% endif %}
  {% if has_checked_tiles %}
    for (int ow = {{ first_pixel }}; {{ "!TAKES_WHOLE_TILES && " if has_whole_tiles }}ow < {{ end_pixel }}; ow += TILE_PIXELS)
      for (int c = {{ first_channel }}; c < {{ end_channel }}; c += LANES) {
{{ filter_tile(none, from_ring) }}
        EACH_PIXEL if (ow + p < OUT_W) WITH_LANE_COUNT(INNER_WIDTH, INNER_TAIL, c, {{ caller() | trim }})
      }
  {% endif %}
{% endmacro %}
