{% include "microkernel.cl" %}
{% include "winograd.cl" %}
// Patches are taken in chunks. A job is one chunk and one block of output
// channels, and a work-item does JOBS_EACH of them. Its three steps pass their results through scratch of
// its own, which stays in cache.
KERNEL void conv_winograd(PARAMETERS) {
  APPLY_OFFSETS
  const int worker = get_global_id(0), first_job = worker * JOBS_EACH, end_job = min(first_job + JOBS_EACH, JOBS);
  inputs += worker * inputs_worker;
  sums += worker * sums_worker;

  for (int job = first_job; job < end_job; job++) {
    const int block = job % BLOCKS, first_patch = job / BLOCKS * CHUNK, patches = min(CHUNK, PATCHES - first_patch);

    if (block == 0 || job == first_job)
      for (int p = 0; p < patches; p++) {
        LOCATE(first_patch + p)
        __global const x_type* pixels[SIDE][SIDE];
        EACH(i, SIDE) EACH(j, SIDE) {
          const int ih = oh - PAD_H + i, iw = ow - PAD_W + j;
          pixels[i][j] = (uint)ih < IN_H & (uint)iw < IN_W ? x + (n * x_n + ih * x_h + iw * x_w) : zeros;
        }
        for (int c = 0; c < INPUT_WIDTH; c += LANES) {
          vec patch[SIDE][SIDE];
          EACH(j, SIDE) {
            EACH(i, SIDE) patch[i][j] = LOAD_OF(x, pixels[i][j], 1, c, INPUT_WIDTH, INPUT_TAIL);
            TRANSFORM_INPUT(COLUMN)
          }
          __global float* transformed = inputs + (p * INPUT_PITCH + c);
          EACH(i, SIDE) {
            TRANSFORM_INPUT(ROW)
            EACH(j, SIDE) store_vector(patch[i][j], transformed), transformed += inputs_position;
          }
        }
      }

    for (int position = 0; position < POSITIONS; position++) {
      const int panel = block * POSITIONS + position;
      __global const float* transformed = inputs + (position * inputs_position + block / GROUP_BLOCKS * GROUP_INPUTS);
      __global const w_type* ahead = w + (panel + 1 < BLOCKS * POSITIONS ? panel + 1 : 0) * GROUP_INPUTS * PANEL;
      for (int p = 0, tile = 0; p < patches; p += TILE_ROWS, tile++) {
        vec sum[TILE_ROWS][TILE_VECTORS];
        __global const float* rows[TILE_ROWS];
        EACH_ROW {
          rows[r] = transformed + min(p + r, patches - 1) * INPUT_PITCH;
          EACH_VECTOR sum[r][v] = 0.0f;
        }
        __global const w_type* weights = w + panel * GROUP_INPUTS * PANEL;
        const long pace = PACE(tile);
        ACCUMULATE(sum, rows, weights, PANEL, GROUP_INPUTS, ahead, pace)
        __global float* stored = sums + (position * sums_position + p * PANEL);
        EACH_ROW EACH_VECTOR store_vector(sum[r][v], stored + r * PANEL + v * LANES);
      }
    }

    for (int p = 0; p < patches; p++) {
      LOCATE(first_patch + p)
      #pragma nounroll
      for (int v = 0; v < PANEL; v += LANES) {
        const int c = block * PANEL + v;
        vec patch[SIDE][SIDE];
        __global const float* stored = sums + (p * PANEL + v);
        EACH(i, SIDE) {
          EACH(j, SIDE) patch[i][j] = load_vector(stored), stored += sums_position;
          TRANSFORM_OUTPUT(ROW)
        }
        EACH(j, OUTS) TRANSFORM_OUTPUT(COLUMN)
{% if inner %}
        EACH(i, OUTS / 2) EACH(j, OUTS / 2)
          if (oh + 2 * i + 1 < OUT_H && ow + 2 * j + 1 < OUT_W) {
            vec pooled;
            EACH(corner, 4) {
              vec value = patch[2 * i + corner / 2][2 * j + corner % 2];
              FINISH_INNER(value, n, 0, oh + 2 * i + corner / 2, ow + 2 * j + corner % 2, c)
              pooled = corner == 0 ? value : {{ "(value > pooled || value != value ? value : pooled)" if kind == "max" else "pooled + value" }};
            }
            STORE(pooled{{ "" if kind == "max" else " * 0.25f" }}, n, 0, oh / 2 + i, ow / 2 + j, c)
          }
{% else %}
        EACH(i, OUTS) if (oh + i < OUT_H)
          EACH(j, OUTS) if (ow + j < OUT_W) STORE(patch[i][j], n, 0, oh + i, ow + j, c)
{% endif %}
      }
    }
  }
}
