// Whether an overlap is above the limit can hang on its last bit, so it is computed as ONNX Runtime does.
#pragma OPENCL FP_CONTRACT OFF
typedef struct { float top, left, bottom, right; } box;

// The kept boxes lie in four rows of ROOM numbers, one for each side.
#define SIDE(side, at, count) kept_load(own + (side) * ROOM + (at), 1, count)
#define NOTE_OVERLAPS(at, count) { \
  const vec top = SIDE(0, at, count), left = SIDE(1, at, count), bottom = SIDE(2, at, count), right = SIDE(3, at, count); \
  const vec height = (bottom < b.bottom ? bottom : b.bottom) - (top > b.top ? top : b.top); \
  const vec width = (right < b.right ? right : b.right) - (left > b.left ? left : b.left); \
  const vec shared = height * width, whole = area + (bottom - top) * (right - left) - shared; \
  hit |= (height > 0.0f) & (width > 0.0f) & (shared / whole > limit_value); }
{% set any = "(bool)" if lanes == 1 else "any" %}

// A team takes one class of one image. Its members each test the next box against those that are kept so far, and
// then settle in turn which of theirs stay.
KERNEL void suppress(PARAMETERS) {
  APPLY_OFFSETS
  const int member = get_global_id(0), row = get_global_id(1);
{% if teams %}
  __local int alive[LARGEST_GROUP];
{% else %}
  if (member || row >= ROWS) return;
{% endif %}
  const int image = row / CLASSES;
  const float limit_value = READ(limit, 0);
  __global float* own = kept + row * 4 * ROOM;
  int count = 0;
  for (int first = 0; first < BOXES && count < ROOM && order[row * BOXES + first] >= 0; first += TEAM) {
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
    for (int turn = 0; turn < TEAM && count < ROOM; turn++) {
      if (member == turn && !{{ any }}(hit)) {
        own[count] = b.top, own[ROOM + count] = b.left, own[2 * ROOM + count] = b.bottom, own[3 * ROOM + count] = b.right;
        y[row * ROOM + count] = number + 1;
      }
{% if teams %}
      if (member == turn) alive[turn] = !hit;
      barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
      if (alive[turn] && member > turn) NOTE_OVERLAPS(count, 1)
      count += alive[turn];
{% else %}
      count += !{{ any }}(hit);
{% endif %}
    }
{% if teams %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
  }
  for (int slot = count + member; slot < ROOM; slot += TEAM) y[row * ROOM + slot] = 0;
}
