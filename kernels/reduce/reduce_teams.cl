{% from "axes.cl" import indices, offset, unravel %}
{% include "team.cl" %}
{% set outer = range(kept - 1) %}
#define COMBINE(a, b) ({{ combine }})
typedef {{ "vec" if along_kept else "RESULT_TYPE" }} value;

// A team computes one result, or one vector of them. Its members take the reduced elements in turn. The second
// dimension numbers the splits of a long reduction, each of which has a team and a result of its own.
KERNEL void reduce_teams(PARAMETERS) {
  APPLY_OFFSETS
  __local value partials[LARGEST_GROUP];
  const int item = get_local_id(0), member = item / APART % TEAM, split = get_global_id(1);
  const int wanted = get_group_id(0) * (get_local_size(0) / TEAM) + item / (APART * TEAM) * APART + item % APART;
  const int slot = min(wanted, SLOTS - 1), row = slot / COLUMNS, column = slot % COLUMNS * LANES;
  {{ unravel("row", outer) }}

  value total = NEUTRAL;
  for (uint position = split * TEAM + member; position < COUNT; position += TEAM * SPLITS) {
    {{ unravel("position", range(kept, rank)) }}
    const int start = {{ offset("x", outer) }} + {{ offset("x", range(kept, rank)) }};
{% if along_kept %}
    const value next = LOAD(x, x + start, 1, column);
{% else %}
    const value next = READ(x, start + column * x_{{ kept - 1 }});
{% endif %}
    total = COMBINE(total, next);
  }
  TEAM_COMBINE(partials, total, COMBINE)
  if (member == 0 && wanted < SLOTS) STORE(total, split, {{ indices(outer) }}column)
}
