// Whether an overlap is above the limit can depend on its last bit, so it is computed as ONNX Runtime does.
#pragma OPENCL FP_CONTRACT OFF
typedef struct { float top, left, bottom, right; } box;

// The kept boxes lie in four rows of CAPACITY numbers, one for each side.
#define SIDE(side, at, count) kept_load(own + (side) * CAPACITY + (at), 1, count)
#define NOTE_OVERLAPS(at, count) { \
  const vec top = SIDE(0, at, count), left = SIDE(1, at, count), bottom = SIDE(2, at, count), right = SIDE(3, at, count); \
  const vec height = (bottom < b.bottom ? bottom : b.bottom) - (top > b.top ? top : b.top); \
  const vec width = (right < b.right ? right : b.right) - (left > b.left ? left : b.left); \
  const vec shared = height * width, whole = area + (bottom - top) * (right - left) - shared; \
  hit |= (height > 0.0f) & (width > 0.0f) & (shared / whole > limit_value); }
{% set any = "(bool)" if lanes == 1 else "any" %}

// Non-maximum suppression. GROUP_SIZE work-items take one class of one image. Each tests one of the next boxes against
// those kept so far. They then decide, one after the other, which of these boxes are kept.
KERNEL void suppress(PARAMETERS) {
  APPLY_OFFSETS
  const int member = get_global_id(0), row = get_global_id(1);
{% if cooperative %}
  __local int alive[LARGEST_GROUP];
{% else %}
  if (member || row >= ROWS) return;
{% endif %}
  const int image = row / CLASSES;
  const float limit_value = READ(limit, 0);
  __global float* own = kept + row * 4 * CAPACITY;
  int count = 0;
  for (int first = 0; first < BOXES && count < CAPACITY && order[row * BOXES + first] >= 0; first += GROUP_SIZE) {
    const int number = first + member < BOXES ? order[row * BOXES + first + member] : -1;
    float given[4];
    EACH(i, 4) given[i] = READ(boxes, image * boxes_0 + max(number, 0) * boxes_1 + i * boxes_2);
{% if is_centred %}
    const box b = {given[1] - given[3] / 2, given[0] - given[2] / 2, given[1] + given[3] / 2, given[0] + given[2] / 2};
{% else %}
    const box b = {min(given[0], given[2]), min(given[1], given[3]), max(given[0], given[2]), max(given[1], given[3])};
{% endif %}
    const float area = (b.bottom - b.top) * (b.right - b.left);
    int{{ lanes if lanes > 1 }} hit = -(number < 0);
    int at = 0;
    while (at + LANES <= count && !{{ any }}(hit))
      for (const int end = min(at + 16 * LANES, count); at + LANES <= end; at += LANES) NOTE_OVERLAPS(at, LANES)
    if (at < count && !{{ any }}(hit)) NOTE_OVERLAPS(at, count - at)
    for (int candidate = 0; candidate < GROUP_SIZE && count < CAPACITY; candidate++) {
      if (member == candidate && !{{ any }}(hit)) {
        own[count] = b.top, own[CAPACITY + count] = b.left, own[2 * CAPACITY + count] = b.bottom, own[3 * CAPACITY + count] = b.right;
        y[row * CAPACITY + count] = number + 1;
      }
{% if cooperative %}
      if (member == candidate) alive[candidate] = !hit;
      barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
      if (alive[candidate] && member > candidate) NOTE_OVERLAPS(count, 1)
      count += alive[candidate];
{% else %}
      count += !{{ any }}(hit);
{% endif %}
    }
{% if cooperative %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
  }
  for (int slot = count + member; slot < CAPACITY; slot += GROUP_SIZE) y[row * CAPACITY + slot] = 0;
}
