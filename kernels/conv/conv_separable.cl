{% include "microkernel.cl" %}
{% import "depthwise_tile.cl" as depthwise with context %}
{% import "projection.cl" as projection with context %}
{{ depthwise }}
// A depthwise convolution, followed by a pointwise one.
// A work-item takes LINES_EACH lines of the output, CHUNK_LINES at a time. It filters them into scratch of
// its own, which stays in cache, and multiplies that by the pointwise weights.
KERNEL void conv_separable(PARAMETERS) {
  APPLY_OFFSETS
  const int worker = get_global_id(0), end_line = min((worker + 1) * LINES_EACH, BATCH * OUT_D * OUT_H);
  filtered += worker * filtered_worker;

  for (int first_line = worker * LINES_EACH; first_line < end_line; first_line += CHUNK_LINES) {
    const int lines = min(CHUNK_LINES, end_line - first_line), pixels = lines * OUT_W;
    for (int index = first_line; index < first_line + lines; index++) {
      const int oh = index % OUT_H, od = index / OUT_H % OUT_D, n = index / OUT_H / OUT_D;
{% call depthwise.filter_line(0, "INNER_WIDTH") %}
      FINISH_INNER_LANES(lane_count, sum[p], n, od, oh, ow + p, c)
      {{ projection.keep("sum[p]", "(index - first_line) * OUT_W + ow + p") }}
{% endcall %}
    }

{{ projection.project("first_line * OUT_W") }}
  }
}
