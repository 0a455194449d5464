// Applies one dot-product instruction, so that the host can check it. A work-item computes one vector of sums.
KERNEL void dot_probe(PARAMETERS) {
  const int at = get_global_id(0) * LANES;
  store_vector(dot_lanes(load_vector(sums + at), load_vector(inputs + at), load_vector(weights + at)), sums + at);
}
