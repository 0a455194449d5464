/* Reorders the rows of the state. They go to other blocks, so a call that fails loses nothing. */
#include "netconv_internal.h"

static size_t product(const Shape *shape, int from, int until) {
    size_t count = 1;
    for (int axis = from; axis < until; axis++) count *= (size_t)shape->at[axis];
    return count;
}

static size_t bytes_from(const Value *value, int axis) {
    return product(&value->capacity, axis, value->capacity.rank) * netconv_type_size(value->type);
}

static void check_request(Session *session, int number, int axis, const int *indices, int count) {
    const Input *input = &session->plan.inputs.at[number];
    const char *name = TEXT_OF(session, input->name);
    if (!session->state[number].block)
        nc_fail(session, NETCONV_BAD_INPUT, "There is no state to reorder until a run has succeeded.");
    if (axis < 0 || axis >= input->axes.rank)
        nc_fail(session, NETCONV_BAD_INPUT, "The state '%s' has no axis %d.", name, axis);
    int extent = input->axes.at[axis], rows = session->state[number].shape.at[axis];
    const Dimension *range = extent < 0 ? &session->plan.dimensions.at[~extent] : NULL;
    if (range ? count < range->low || count > range->high || (count - range->low) % range->step : count != extent)
        nc_fail(session, NETCONV_BAD_INPUT,
                "Axis %d of the state '%s' cannot take %d rows. Compile the plan with a --batch that has that size.",
                axis, name, count);
    for (int row = 0; row < count; row++)
        if (indices[row] < 0 || indices[row] >= rows)
            nc_fail(session, NETCONV_BAD_INPUT, "There is no row %d. The state '%s' has %d, which are counted from 0.",
                    indices[row], name, rows);
}

/* A cache keeps its spare capacity, so that the next run appends in place. */
static void push_reordered(Session *session, Value old, int axis, const int *indices, int count) {
    int base = session->stack.count, padded = 0;
    if (old.capacity.at[axis] != old.shape.at[axis]) old = nc_without_gaps(session, old);
    for (int each = 0; each < old.shape.rank; each++)
        if (old.capacity.at[each] != old.shape.at[each]) padded = each;
    Value reordered = old;
    Shape row_shape = old.shape;
    row_shape.at[axis] = 1;
    reordered.shape.at[axis] = reordered.capacity.at[axis] = count;
    reordered.offset = 0;
    reordered.block = nc_new_block(session, nc_bytes(session, old.type, &reordered.capacity));
    nc_push(session, reordered);
    /* A rectangle leaves gaps along one axis, the later of the two. Any axes before the earlier take further copies. */
    int earlier = padded < axis ? padded : axis, later = padded < axis ? axis : padded;
    size_t width = product(&row_shape, later, row_shape.rank) * netconv_type_size(old.type);
    for (size_t outer = 0; outer < product(&row_shape, 0, earlier); outer++)
        for (int row = 0; row < count; row++) {
            Value to = reordered, from = old;
            to.offset += outer * bytes_from(&to, earlier) + (size_t)row * bytes_from(&to, axis + 1);
            from.offset += outer * bytes_from(&from, earlier) + (size_t)indices[row] * bytes_from(&from, axis + 1);
            nc_copy_rows(session, &to, bytes_from(&to, later), &from, bytes_from(&from, later), width,
                         product(&row_shape, earlier, later));
        }
    nc_keep_top(session, base, 1);
}

netconv_status netconv_reorder_state(Session *session, const int *indices, int count, const int *axes,
                                     netconv_error *error) {
    CATCH_FAILURES(session, error);
    if (!indices || count < 1 || !axes)
        nc_fail(session, NETCONV_BAD_INPUT, "Give one or more indices, and an axis for each input.");
    for (int number = 0; number < session->plan.inputs.count; number++) {
        if (!session->input_ports[number].is_state || axes[number] == NETCONV_NO_AXIS) continue;
        check_request(session, number, axes[number], indices, count);
        push_reordered(session, session->state[number], axes[number], indices, count);
    }
    if (!session->stack.count)
        nc_fail(session, NETCONV_BAD_INPUT, "No state has a batch, so there is nothing to reorder.");
    nc_check_code(session, session->device.cl.Finish(session->queue), "reordering the state");
    for (int number = 0, kept = 0; number < session->plan.inputs.count; number++)
        if (session->input_ports[number].is_state && axes[number] != NETCONV_NO_AXIS)
            nc_assign(session, &session->state[number], session->stack.at[kept++].value);
    nc_end_run(session);
    return NETCONV_OK;
}
