// A team is the TEAM work-items of a group that compute one result. Its members lie APART items apart.
// TEAM_COMBINE leaves in each member's `variable` the combination of them all. Every work-item must reach it.
#define TEAM_COMBINE(shared, variable, COMBINE) { \
  const int item = get_local_id(0); \
  shared[item] = variable; \
  for (int reach = TEAM / 2; reach > 0; reach /= 2) { \
    barrier(CLK_LOCAL_MEM_FENCE); \
    if (member < reach) shared[item] = COMBINE(shared[item], shared[item + reach * APART]); \
  } \
  barrier(CLK_LOCAL_MEM_FENCE); \
  variable = shared[item - member * APART]; \
  barrier(CLK_LOCAL_MEM_FENCE); }

