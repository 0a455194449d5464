{% include "prefetch.cl" %}

#define STREAMS 8
#define LINE (64 / (int)sizeof(w_type))

// A work-item multiplies one row by PANELS_EACH panels of weights. It lists the inputs that are not zero, and reads
// only their weights, STREAMS rows at a time, while it fetches the next.
KERNEL void gemm_sparse(PARAMETERS) {
  APPLY_OFFSETS
  const int first_panel = get_global_id(0) * PANELS_EACH, end_panel = min(first_panel + PANELS_EACH, PANELS);
  if (first_panel >= end_panel) return;
  listed += get_global_id(0) * listed_worker;
  int count = 0;
  APPENDING for (int k = 0; k < K; k++) {
    listed[count] = k;
    count += a[k] != 0.0f | unskippable[k];
  }

  for (int panel = first_panel; panel < end_panel; panel++) {
    __global const w_type* weights = w + panel * K * PANEL;
    vec sum[PANEL / LANES];
    for (int v = 0; v < PANEL / LANES; v++) sum[v] = 0.0f;
    int done = 0;
    for (; done + STREAMS <= count; done += STREAMS) {
      __global const w_type *row[STREAMS], *next[STREAMS];
      float input[STREAMS];
      EACH(i, STREAMS) {
        input[i] = a[listed[done + i]], row[i] = weights + listed[done + i] * PANEL;
        next[i] = weights + listed[min(done + STREAMS + i, count - 1)] * PANEL;
      }
      #pragma nounroll
      for (long line = 0; line < PANEL; line += LINE) EACH(i, STREAMS) {
        FETCH(next[i] + line);
        EACH(v, LINE / LANES) sum[line / LANES + v] += input[i] * w_load(row[i] + line + v * LANES, 1, LANES);
      }
    }
    for (; done < count; done++)
      for (int v = 0; v < PANEL / LANES; v++)
        sum[v] += a[listed[done]] * w_load(weights + listed[done] * PANEL + v * LANES, 1, LANES);
    for (int v = 0; v < PANEL / LANES; v++) STORE(sum[v], 0, 0, 0, panel * PANEL + v * LANES)
  }
}
