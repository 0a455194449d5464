// Applies one spelling of the dot product, so that the host can check it.
KERNEL void dot_probe(PARAMETERS) {
  const int at = get_global_id(0) * LANES;
  store_vector(dot_words(load_vector(sums + at), load_vector(inputs + at), load_vector(weights + at)), sums + at);
}
