{% include "microkernel.cl" %}
{% include "winograd.cl" %}
{% if dot %}
// Transformed inputs are whole numbers that fit shorts. Sums wrap around, and come out a whole multiple too large.
// Multiplying by the INVERSE of its odd part, and shifting the rest out, gives the exact result.
#define PER_LANE 2
#define KEEP(value, p) vstore{{ lanes // 2 }}(as_int{{ lanes // 2 }}(convert_short{{ lanes }}(convert_ivec(value))), 0, p)
#define WEIGHED(sum, i, j) ((sum) << 2 * ((i == 5) + (j == 5)))
#define FINISHED(sum, c) (((sum) * INVERSE >> EXCESS_BITS) + START(c))
{% else %}
#define PER_LANE 1
#define KEEP(value, p) store_vector(value, p)
#define WEIGHED(sum, i, j) sum
#define FINISHED(sum, c) sum
{% endif %}

// Winograd's convolution for CPUs. A job is one CHUNK of patches and one block of output channels, and a work-item
// does JOBS_EACH of them. It transforms the inputs, multiplies them at each position, and transforms the sums. These
// steps pass their results through scratch of its own, which stays in cache.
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
          const int ih = oh * STRIDE_H - PAD_H + i, iw = ow * STRIDE_W - PAD_W + j;
          pixels[i][j] = (uint)ih < IN_H & (uint)iw < IN_W ? x + (n * x_n + ih * x_h + iw * x_w) : zeros;
        }
        for (int c = 0; c < INPUT_WIDTH; c += LANES) {
          vec patch[SIDE][SIDE];
          EACH(j, SIDE) {
            EACH(i, SIDE) patch[i][j] = LOAD_OF(x, pixels[i][j], 1, c, INPUT_WIDTH, INPUT_TAIL);
            TRANSFORM_INPUT(COLUMN)
          }
          __global operand* transformed = inputs + (p * INPUT_PITCH + c / PER_LANE);
          EACH(i, SIDE) {
            TRANSFORM_INPUT(ROW)
            EACH(j, SIDE) KEEP(patch[i][j], transformed), transformed += inputs_position;
          }
        }
      }

    for (int position = 0; position < POSITIONS; position++) {
      const int panel = block * POSITIONS + position;
      __global const operand* transformed = inputs + (position * inputs_position + block / GROUP_BLOCKS * GROUP_INPUTS);
      __global const w_type* ahead = w + (panel + 1 < BLOCKS * POSITIONS ? panel + 1 : 0) * GROUP_INPUTS * PANEL;
      for (int p = 0, tile = 0; p < patches; p += TILE_ROWS, tile++) {
        operand_vec sum[TILE_ROWS][TILE_VECTORS];
        __global const operand* rows[TILE_ROWS];
        EACH_ROW {
          rows[r] = transformed + min(p + r, patches - 1) * INPUT_PITCH;
          EACH_VECTOR sum[r][v] = 0;
        }
        __global const w_type* weights = w + panel * GROUP_INPUTS * PANEL;
        const long pace = PACE(patches);
        ACCUMULATE(sum, rows, weights, PANEL, GROUP_INPUTS, ahead, pace)
        __global operand* stored = sums + (position * sums_position + p * PANEL);
        EACH_ROW EACH_VECTOR store_vector(sum[r][v], stored + r * PANEL + v * LANES);
      }
    }

    for (int p = 0; p < patches; p++) {
      LOCATE(first_patch + p)
      #pragma nounroll
      for (int v = 0; v < PANEL; v += LANES) {
        const int c = block * PANEL + v;
        operand_vec patch[SIDE][SIDE];
        __global const operand* stored = sums + (p * PANEL + v);
        EACH(i, SIDE) {
          EACH(j, SIDE) patch[i][j] = WEIGHED(load_vector(stored), i, j), stored += sums_position;
          TRANSFORM_OUTPUT(ROW)
        }
        EACH(j, OUTS) TRANSFORM_OUTPUT(COLUMN)
#ifdef REPORT_MIXING
        if (v == 0) WATCH_OUTPUTS  // an input reaches all channels of its group, so one vector of them shows it
#endif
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
          EACH(j, OUTS) if (ow + j < OUT_W) STORE(FINISHED(patch[i][j], c), n, 0, oh + i, ow + j, c)
{% endif %}
      }
    }
  }
}
