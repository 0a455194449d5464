// The two neighbours of a coordinate along an axis, and the weight of each. Both are zero outside the image.
typedef struct { int low, high; float low_weight, high_weight; } neighbours;

INLINE neighbours around(const float coordinate, const int extent, const int stride) {
  const bool is_inside = coordinate >= -1.0f && coordinate <= extent;
  const float at = is_inside ? clamp(coordinate, 0.0f, extent - 1.0f) : 0.0f;
  const int low = at, high = min(low + 1, extent - 1);
  const neighbours found = {low * stride, high * stride, is_inside ? 1.0f - (at - low) : 0.0f, at - low};
  return found;
}

// The first pixel of a bin along an axis, and the one after its last.
INLINE int2 pixels_of(const int bin, const int bins, const float first, const float last, const int extent) {
  const float size = QUOTIENT(fmax(last - first + 1.0f, 1.0f), (float)bins);
  const float2 ends = (float2)(floor(bin * size), ceil((bin + 1) * size)) + first;
  return convert_int2(fmin(fmax(ends, 0.0f), (float)extent));
}

// RoiAlign and MaxRoiPool. A bin is one output pixel of one region. A work-item takes BLOCK vectors of channels in
// each of BINS_EACH bins.
KERNEL void roi_align(PARAMETERS) {
  APPLY_OFFSETS
  const int channel = get_global_id(0) * BLOCK * LANES, first = get_global_id(1) * BINS_EACH;
  if (channel >= WIDTH) return;
  for (int bin = first; bin < min(first + BINS_EACH, BINS); bin++) {
    const int column = bin % COLUMNS, row = bin / COLUMNS % ROWS, region = bin / COLUMNS / ROWS;
    float corner[4];
    EACH(i, 4) corner[i] = READ(regions, region * regions_0 + i * regions_1) * SCALE - 0.5f * IS_CENTRED;
    const int image = images[region * images_0] * x_n;
    vec total[BLOCK];
{% if is_rounded %}
    EACH(i, 4) corner[i] = round(corner[i]);
    const int2 down = pixels_of(row, ROWS, corner[1], corner[3], IMAGE_HEIGHT);
    const int2 across = pixels_of(column, COLUMNS, corner[0], corner[2], IMAGE_WIDTH);
    EACH(b, BLOCK) total[b] = down.x < down.y && across.x < across.y ? -INFINITY : 0.0f;
    for (int i = down.x; i < down.y; i++)
      for (int j = across.x; j < across.y; j++)
        EACH(b, BLOCK) if (channel + b * LANES < WIDTH)
          total[b] = fmax(total[b], LOAD(x, x + image + i * x_h + j * x_w, 1, channel + b * LANES));
    const float share = 1.0f;
{% else %}
    const float least = IS_CENTRED ? -INFINITY : 1.0f;
    const float height = QUOTIENT(fmax(corner[3] - corner[1], least), (float)ROWS);
    const float width = QUOTIENT(fmax(corner[2] - corner[0], least), (float)COLUMNS);
    const int down = SAMPLES ? SAMPLES : (int)fmin(fmax(ceil(height), 0.0f), MOST_SAMPLES);
    const int across = SAMPLES ? SAMPLES : (int)fmin(fmax(ceil(width), 0.0f), MOST_SAMPLES);
    EACH(b, BLOCK) total[b] = IS_MAX && down * across ? -INFINITY : 0.0f;
    for (int i = 0; i < down; i++) {
      const neighbours h = around(corner[1] + row * height + (i + 0.5f) * height / down, IMAGE_HEIGHT, x_h);
      for (int j = 0; j < across; j++) {
        const neighbours w = around(corner[0] + column * width + (j + 0.5f) * width / across, IMAGE_WIDTH, x_w);
        EACH(b, BLOCK) if (channel + b * LANES < WIDTH) {
#define TAP(vertical, horizontal) \
  (h.vertical##_weight * w.horizontal##_weight * LOAD(x, x + image + h.vertical + w.horizontal, 1, channel + b * LANES))
          const vec p = TAP(low, low), q = TAP(low, high), r = TAP(high, low), s = TAP(high, high);
          // ONNX's max is over the weighted neighbours, and not over their sum.
          total[b] = IS_MAX ? fmax(total[b], fmax(fmax(p, q), fmax(r, s))) : total[b] + (p + q + r + s);
        }
      }
    }
    const float share = IS_MAX ? 1.0f : 1.0f / max(down * across, 1);
{% endif %}
    EACH(b, BLOCK) STORE(total[b] * share, region, row, column, channel + b * LANES)
  }
}
