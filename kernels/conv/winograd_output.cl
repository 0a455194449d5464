{% include "winograd.cl" %}
// A work-item turns the sums of one channel of one patch into its outputs.
KERNEL void winograd_output(PARAMETERS) {
  APPLY_OFFSETS
  const int c = get_global_id(0), index = get_global_id(1);
  if (c >= CHANNELS || index >= PATCHES) return;
  LOCATE(index)
  vec patch[SIDE][SIDE];
  EACH(i, SIDE) {
    EACH(j, SIDE) patch[i][j] = sums[(i * SIDE + j) * sums_position + index * sums_patch + c];
    TRANSFORM_OUTPUT(ROW)
  }
  EACH(j, OUTS) TRANSFORM_OUTPUT(COLUMN)
  EACH(i, OUTS) if (oh + i < OUT_H)
    EACH(j, OUTS) if (ow + j < OUT_W) STORE(patch[i][j], n, 0, oh + i, ow + j, c)
}
