{% include "microkernel.cl" %}

{% import "projection.cl" as projection with context %}
// An elementwise gate, followed by a pointwise convolution.
// A work-item takes PIXELS_EACH pixels, CHUNK at a time. It computes their inputs into scratch of its own, which stays
// in cache, and multiplies that by the weights.
KERNEL void conv_gated(PARAMETERS) {
  APPLY_OFFSETS
  const int worker = get_global_id(0), end_pixel = min((worker + 1) * PIXELS_EACH, PIXELS);
  filtered += worker * filtered_worker;
  for (int first_pixel = worker * PIXELS_EACH; first_pixel < end_pixel; first_pixel += CHUNK) {
    const int pixels = min(CHUNK, end_pixel - first_pixel);
    for (int p = 0; p < pixels; p++) {
      const int n = (first_pixel + p) / IMAGE_PIXELS, place = (first_pixel + p) % IMAGE_PIXELS;
      for (int c = 0; c < INNER_WIDTH; c += LANES) {
        vec input = 0.0f;
        FINISH_INNER(input, n, place, c)
        {{ projection.keep("input", "p") }}
      }
    }
{{ projection.project("first_pixel") }}
  }
}
