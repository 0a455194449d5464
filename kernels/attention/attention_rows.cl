{% from "axes.cl" import indices, offset, unravel %}
{% include "microkernel.cl" %}
#define HEAD_PITCH ((HEAD_SIZE + LANES - 1) / LANES * LANES)
#define LOAD_CHANNELS(tensor, p, d) LOAD_OF(tensor, p, 1, d, HEAD_SIZE, HEAD_TAIL)
#define EACH_KEY_VECTOR for (int t = 0; t < KEYS; t += LANES)

#define OVER_LANES(name, vector, COMBINED) \
  float name; \
  { \
    float lane[LANES]; \
    store_vector(vector, lane); \
    for (int reach = LANES / 2; reach > 0; reach /= 2) EACH(i, LANES / 2) if (i < reach) { \
      const float a = lane[i], b = lane[i + reach]; \
      lane[i] = COMBINED; \
    } \
    name = lane[0]; \
  }

#define JOB_ROWS (JOB_TILES * TILE_ROWS)
#define EACH_TILE for (int tile = 0; tile < rows; tile += TILE_ROWS)
#define VALUE_PANEL (VALUE_VECTORS * LANES)
{% set place = indices(heads) ~ "(first_row + row) / QUERIES, (first_row + row) % QUERIES" %}

// Attention for CPUs. A job is a few tiles of one head's rows, and a work-item does JOBS_EACH of them. It keeps their
// scores in scratch of its own, where the softmax turns them into the weights of the values.
KERNEL void attention_rows(PARAMETERS) {
  APPLY_OFFSETS
  const int first_job = get_global_id(0) * JOBS_EACH, end_job = min(first_job + JOBS_EACH, HEADS * HEAD_JOBS);
  __global float* scores = scratch + get_global_id(0) * scratch_worker;
  __global float* queries = scores + JOB_ROWS * PITCH;

  for (int job = first_job; job < end_job; job++) {
    const int head = job / HEAD_JOBS, first_row = job % HEAD_JOBS * JOB_ROWS, rows = min(JOB_ROWS, ROWS - first_row);
    {{ unravel("head", heads) }}
    __global const k_type* keys = k + {{ offset("k", heads) }};
    __global const v_type* values = v + {{ offset("v", heads) }};
    for (int r = 0; r < (rows + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS; r++) {  // rows past the end repeat the last
      const int row = first_row + min(r, rows - 1);
      __global const q_type* query = q + ({{ offset("q", heads) }} + row / QUERIES * q_member + row % QUERIES * q_row);
      for (int d = 0; d < HEAD_SIZE; d += LANES) store_vector(LOAD_CHANNELS(q, query, d), queries + r * HEAD_PITCH + d);
    }

{% if transposes %}
    // Once for each head, the keys become panels of [channel, key], in squares that are transposed in registers.
    // The values become panels too, since their rows may lie so far apart that they drive each other from the cache.
    __global float* panels = queries + JOB_ROWS * HEAD_PITCH;
    __global float* value_panels = panels + PITCH * HEAD_PITCH;
    if (first_row == 0 || job == first_job) {
      for (int t = 0; t < KEYS; t++)
        for (int column = 0; column < WIDTH; column += VALUE_PANEL) EACH(u, VALUE_VECTORS) {
          const int at = min(column + u * LANES, (WIDTH - 1) / LANES * LANES);
          FETCH_NEAR(values + min(t + LANES, KEYS - 1) * v_key + at);
          store_vector(LOAD(v, values + t * v_key, 1, at), value_panels + (column * KEYS + t * VALUE_PANEL + u * LANES));
        }
      for (int t = 0; t < PITCH; t += LANES)
        for (int d = 0; d < HEAD_SIZE; d += LANES) {
          vec square[LANES], mixed[LANES];
          EACH(i, LANES) square[i] = LOAD_CHANNELS(k, keys + min(t + i, KEYS - 1) * k_key, d);
          EACH(level, {{ lanes.bit_length() - 1 }}) {
            EACH(i, LANES / 2) {
              mixed[i] = EVENS(square[2 * i], square[2 * i + 1]);
              mixed[i + LANES / 2] = ODDS(square[2 * i], square[2 * i + 1]);
            }
            EACH(i, LANES) square[i] = mixed[i];
          }
          EACH(i, LANES) store_vector(square[i], panels + (t / PANEL * HEAD_PITCH + d + i) * PANEL + t % PANEL);
        }
    }
    for (int t = 0; t < KEYS; t += PANEL) EACH_TILE {
      vec sum[TILE_ROWS][TILE_VECTORS];
      EACH_ROW EACH(u, TILE_VECTORS) sum[r][u] = 0.0f;
      __global const float* panel = panels + t * HEAD_PITCH;
      __global const float* query = queries + tile * HEAD_PITCH;
      #pragma unroll 2
      for (long d = 0; d < HEAD_SIZE; d++, panel += PANEL)
        EACH_ROW EACH(u, TILE_VECTORS) sum[r][u] += query[r * HEAD_PITCH + d] * load_vector(panel + u * LANES);
      EACH_ROW EACH(u, TILE_VECTORS) store_vector(sum[r][u], scores + (tile + r) * PITCH + t + u * LANES);
    }
{% else %}
    // A vector of products for each of LANES keys.
    EACH_KEY_VECTOR
      #pragma nounroll
      for (int r = 0; r < rows; r++) {
        vec products[LANES];
        EACH(i, LANES) {
          __global const k_type* key = keys + min(t + i, KEYS - 1) * k_key;
          products[i] = 0.0f;
          for (int d = 0; d < HEAD_SIZE; d += LANES) {
            if (r == 0) FETCH_NEAR(key + LANES * k_key + d);
            products[i] += LOAD_CHANNELS(k, key, d) * load_vector(queries + r * HEAD_PITCH + d);
          }
        }
        SUM_EACH(products)
        store_vector(products[0], scores + r * PITCH + t);
      }
{% endif %}

    // Each step takes all rows, so that one row's work covers the wait for another's maximum or sum.
    float peak[JOB_ROWS], scale[JOB_ROWS];
    for (int row = 0; row < rows; row++) {
      __global float* own = scores + row * PITCH;
      vec peaks = -INFINITY;
      EACH_KEY_VECTOR {
        vec score = load_vector(own + t);
        FINISH_SCORES(score, {{ place }}, t)
        score = LANE_NUMBERS < KEYS - t ? score : (vec)(-INFINITY);
        peaks = score > peaks ? score : peaks;
        store_vector(score, own + t);
      }
      OVER_LANES(highest, peaks, a > b ? a : b)
      peak[row] = highest;
    }
    for (int row = 0; row < rows; row++) {
      __global float* own = scores + row * PITCH;
      vec sums = 0.0f;
      EACH_KEY_VECTOR {
        const vec power = activation_exp(load_vector(own + t) - peak[row]);
        sums += power;
        store_vector(power, own + t);
      }
      OVER_LANES(total, sums, a + b)
      scale[row] = 1.0f / total;
    }
    for (int row = 0; row < rows; row++) {
      __global float* own = scores + row * PITCH;
      EACH_KEY_VECTOR {
        vec weight = load_vector(own + t) * scale[row];
        FINISH_WEIGHTS(weight, {{ place }}, t)
        store_vector(weight, own + t);
      }
    }

    for (int column = 0; column < WIDTH; column += VALUE_PANEL) EACH_TILE {
      vec sum[TILE_ROWS][VALUE_VECTORS];
      __global const float* weights[TILE_ROWS];
      EACH_ROW {
        weights[r] = scores + min(tile + r, rows - 1) * PITCH;
        EACH(u, VALUE_VECTORS) sum[r][u] = 0.0f;
      }
{% if transposes %}
      __global const float* line = value_panels + column * KEYS;
      for (long t = 0; t < KEYS; t++, line += VALUE_PANEL)
        EACH_ROW EACH(u, VALUE_VECTORS) sum[r][u] += weights[r][t] * load_vector(line + u * LANES);
{% else %}
      int at[VALUE_VECTORS];
      EACH(u, VALUE_VECTORS) at[u] = min(column + u * LANES, (WIDTH - 1) / LANES * LANES);
      __global const v_type* line = values;
      for (long t = 0; t < KEYS; t++, line += v_key)
        EACH(u, VALUE_VECTORS) {
          FETCH_NEAR(line + LANES * v_key + at[u]);
          const vec value = LOAD(v, line, 1, at[u]);
          EACH_ROW sum[r][u] += weights[r][t] * value;
        }
{% endif %}
      EACH_ROW {
        const int row = tile + r;
        if (row < rows) EACH(u, VALUE_VECTORS) STORE(sum[r][u], {{ place }}, column + u * LANES)
      }
    }
  }
}
