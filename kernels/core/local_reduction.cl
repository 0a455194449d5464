// A reduction through local memory. REDUCTION_ITEMS work-items of a work-group compute one result. Their local ids are
// APART apart, and `member` numbers them. COMBINE_ACROSS_ITEMS leaves the combination of all their values in each
// one's `variable`. It has barriers, so every work-item of the work-group must reach it.
#define COMBINE_ACROSS_ITEMS(shared, variable, COMBINE) { \
  const int item = get_local_id(0); \
  shared[item] = variable; \
  for (int reach = REDUCTION_ITEMS / 2; reach > 0; reach /= 2) { \
    barrier(CLK_LOCAL_MEM_FENCE); \
    if (member < reach) shared[item] = COMBINE(shared[item], shared[item + reach * APART]); \
  } \
  barrier(CLK_LOCAL_MEM_FENCE); \
  variable = shared[item - member * APART]; \
  barrier(CLK_LOCAL_MEM_FENCE); }

