{% include "winograd.cl" %}
#define BLOCK 32
#define K_TILE 8
#define ROW_VEC4S (BLOCK / 4)
#define PLANE (K_TILE * ROW_VEC4S)

// Winograd's F(2, 3) for GPUs, in one launch.
// A work-group computes BLOCK patches by BLOCK output channels, K_TILE input channels at a time. Each work-item
// transforms one channel of one patch into local memory, and then sums 8 patches by 8 channels of one position.
KERNEL __attribute__((reqd_work_group_size(256, 1, 1))) void conv_winograd_local(PARAMETERS) {
  APPLY_OFFSETS
  __local float4 inputs[POSITIONS * PLANE], weights[POSITIONS * PLANE];  // each is [position, channel, vec4]
  const int item = get_local_id(0), position = item / 16, down = item / 4 % 4, across = item % 4;
  const int block = get_group_id(0) % BLOCKS, first_patch = get_group_id(0) / BLOCKS * BLOCK;
  w += block * POSITIONS * INPUTS * BLOCK;
  float4 sum[8][2];
  EACH(r, 8) EACH(v, 2) sum[r][v] = 0.0f;

  for (int k_start = 0; k_start < INPUTS; k_start += K_TILE) {
    const int c = item % K_TILE;
    LOCATE(min(first_patch + item / K_TILE, PATCHES - 1))
    float patch[SIDE][SIDE];
    EACH(i, SIDE) EACH(j, SIDE) {
      const int ih = oh - PAD_H + i, iw = ow - PAD_W + j;
      const bool inside = (uint)ih < IN_H & (uint)iw < IN_W & k_start + c < INPUTS;
      patch[i][j] = inside ? READ(x, n * x_n + ih * x_h + iw * x_w + (k_start + c) * x_c) : 0.0f;
    }
    if (block == 0) WATCH_INPUTS
    EACH(j, SIDE) TRANSFORM_INPUT(COLUMN)
    EACH(i, SIDE) {
      TRANSFORM_INPUT(ROW)
      // Each channel's patches are rotated by one more vec4, which spreads these writes over the banks.
      EACH(j, SIDE) ((__local float*)inputs)[((i * SIDE + j) * K_TILE + c) * BLOCK + (item / K_TILE + 4 * c) % BLOCK] = patch[i][j];
    }
    EACH(load, 4) {
      const int at = load * 256 + item, k = k_start + at / ROW_VEC4S % K_TILE;
      weights[at] = k < INPUTS ? vload4((at / PLANE * INPUTS + k) * ROW_VEC4S + at % ROW_VEC4S, w) : (float4)(0.0f);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(k, K_TILE) EACH(u, 2) {
      const float4 input = inputs[position * PLANE + k * ROW_VEC4S + (u * 4 + down + k) % ROW_VEC4S];
      EACH(v, 2) {
        const float4 weight = weights[position * PLANE + k * ROW_VEC4S + v * 4 + across];
        sum[4 * u][v] += input.x * weight, sum[4 * u + 1][v] += input.y * weight;
        sum[4 * u + 2][v] += input.z * weight, sum[4 * u + 3][v] += input.w * weight;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // In each pass, 8 patches go through local memory to the work-items that finish one channel of one.
  EACH(pass, 4) {
    EACH(r, 2) EACH(v, 2) inputs[position * PLANE + (down * 2 + r) * ROW_VEC4S + v * 4 + across] = sum[2 * pass + r][v];
    barrier(CLK_LOCAL_MEM_FENCE);
    float patch[SIDE][SIDE];
    EACH(i, SIDE) {
      EACH(j, SIDE) patch[i][j] = ((__local float*)inputs)[(i * SIDE + j) * PLANE * 4 + item];
      TRANSFORM_OUTPUT(ROW)
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(j, OUTS) TRANSFORM_OUTPUT(COLUMN)
    const int index = first_patch + pass / 2 * 16 + item / (2 * BLOCK) * 4 + pass % 2 * 2 + item / BLOCK % 2;
    const int channel = block * BLOCK + item % BLOCK;
    LOCATE(index)
    if (index < PATCHES && channel < CHANNELS)
      EACH(i, OUTS) if (oh + i < OUT_H)
        EACH(j, OUTS) if (ow + j < OUT_W) STORE(patch[i][j], n, 0, oh + i, ow + j, channel)
  }
}
