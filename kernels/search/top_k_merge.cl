{% include "ranking.cl" %}
// Merges each WAYS sorted runs of LENGTH entries into one of K. An entry's place is the number of those that beat it,
// which a bisection of each other run finds. A work-item takes SPAN entries.
KERNEL void top_k_merge(PARAMETERS) {
  APPLY_OFFSETS
  const int first = get_global_id(0) * SPAN, merge = get_global_id(1);
  if (merge >= MERGES) return;
  __global const entry* given = (__global const entry*)runs + merge * WAYS * LENGTH;
  for (int at = first; at < min(first + SPAN, WAYS * LENGTH); at++) {
    const entry own = given[at];
    const int way = at / LENGTH;
    int place = at % LENGTH;
    for (int other = 0; other < WAYS && place < K; other++) {
      if (other == way) continue;
      int low = 0;
      for (int left = LENGTH; left > 0;) {
        const entry rival = given[other * LENGTH + low + left / 2];
        const bool is_ahead = other < way ? !BEATS(own, rival) : BEATS(rival, own);  // missing entries are equal
        low += is_ahead ? left / 2 + 1 : 0;
        left = (left - is_ahead) / 2;
      }
      place += low;
    }
    if (place < K) {{ "y[merge * K + place] = POSITION(own)" if is_last else "((__global entry*)y)[merge * K + place] = own" }};
  }
}
