{% include "winograd.cl" %}
// A work-item transforms one channel of one patch. Vectors would take more registers than they are worth.
KERNEL void winograd_input(PARAMETERS) {
  APPLY_OFFSETS
  const int c = get_global_id(0), index = get_global_id(1);
  if (c >= CHANNELS || index >= PATCHES) return;
  LOCATE(index)
  vec patch[SIDE][SIDE];
  EACH(i, SIDE) EACH(j, SIDE) {
    const int ih = oh - PAD_H + i, iw = ow - PAD_W + j;
    patch[i][j] = (uint)ih < IN_H & (uint)iw < IN_W ? READ(x, n * x_n + ih * x_h + iw * x_w + c * x_c) : 0.0f;
  }
  WATCH_INPUTS
  EACH(j, SIDE) TRANSFORM_INPUT(COLUMN)
  EACH(i, SIDE) {
    TRANSFORM_INPUT(ROW)
    EACH(j, SIDE) inputs[(i * SIDE + j) * inputs_position + index * inputs_patch + c] = patch[i][j];
  }
}
