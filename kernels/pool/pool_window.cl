// The bounds of a pool's window, for pool.cl and pool_gradient.cl.

// How many taps from `start` lie before `limit`.
#define TAPS_BEFORE(limit, start, AXIS) \
  clamp(((limit) - (start) + DILATION_##AXIS - 1) / DILATION_##AXIS, 0, TAPS_##AXIS)

// The window of output `index` starts at start_AXIS. Its taps first_AXIS to end_AXIS are inside the image.
#define WINDOW(AXIS, index) \
  const int start_##AXIS = (index) * STRIDE_##AXIS - PAD_##AXIS; \
  const int first_##AXIS = TAPS_BEFORE(0, start_##AXIS, AXIS), end_##AXIS = TAPS_BEFORE(IN_##AXIS, start_##AXIS, AXIS);
#define IS_WHOLE(AXIS) (start_##AXIS >= 0 & start_##AXIS + (TAPS_##AXIS - 1) * DILATION_##AXIS < IN_##AXIS)

{% if kind == "average_with_padding" %}
#define COUNTED(AXIS) TAPS_BEFORE(IN_##AXIS + PAD_AFTER_##AXIS, start_##AXIS, AXIS)
{% elif kind == "average" %}
#define COUNTED(AXIS) (end_##AXIS - first_##AXIS)
{% else %}
#define COUNTED(AXIS) 1
{% endif %}
