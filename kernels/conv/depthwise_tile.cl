// The depthwise filter that several kernels share. A work-item sums TILE_PIXELS pixels of one vector of channels.
#define EACH_PIXEL EACH(p, TILE_PIXELS)
#define TILE_SPAN ((TILE_PIXELS - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1)

{# Adds one line of the filter for the channels at c to sum[TILE_PIXELS]. `load` sets `input` to the line's pixel i. #}
{% macro line_of_taps(number, load) %}
            __global const filters_type* taps = filters + (c * FILTER_CHANNEL + ({{ number }}) * TAPS_W * FILTER_TAP);
            vec tap[TAPS_W];
            EACH(kw, TAPS_W) tap[kw] = filters_load(taps + kw * FILTER_TAP, 1, LANES);
            // Each input is loaded once, and added to every pixel whose window holds it.
            EACH(i, TILE_SPAN) {
              {{ load }}
              EACH_PIXEL {
                const int reach = i - p * STRIDE_W;
                if (reach >= 0 && reach % DILATION_W == 0 && reach / DILATION_W < TAPS_W)
                  sum[p] += input * tap[reach / DILATION_W];
              }
            }
{% endmacro %}

{# Sets sum[TILE_PIXELS] for the pixels from (n, od, oh, ow) and the vector of channels at c. #}
{% macro depthwise_tile() %}
  {% set load %}
              if (i) line += x_w;
              if ((uint)(left + i) >= IN_W) continue;
              const vec input = LOAD_OF(x, line, 1, c, INNER_WIDTH, INNER_TAIL){{ " - (float)ZERO" if integers }};
  {% endset %}
        vec sum[TILE_PIXELS];
        EACH_PIXEL sum[p] = 0.0f;
        const int left = ow * STRIDE_W - PAD_W;
        for (int kd = 0; kd < TAPS_D; kd++)
          #pragma {{ "nounroll" if on_cpu else "unroll" }}
          for (int kh = 0; kh < TAPS_H; kh++) {
            const int id = od * STRIDE_D + kd * DILATION_D - PAD_D, ih = oh * STRIDE_H + kh * DILATION_H - PAD_H;
            if ((uint)id >= IN_D || (uint)ih >= IN_H) continue;
            __global const x_type* line = x + (n * x_n + id * x_d + ih * x_h + left * x_w);
{{ line_of_taps("kd * TAPS_H + kh", load | trim) }}
          }
{% endmacro %}
