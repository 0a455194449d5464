/* The stack of a run's values. An entry keeps its block from being spare, and a failed run drops them all. */
#include "netconv_internal.h"

/* Puts a value into a place that holds its block. */
void nc_assign(Session *session, Value *holder, Value value) {
    if (value.block) value.block->references++;
    nc_release(session, holder->block);
    *holder = value;
}

/* It may move the stack, and so ends any pointer into it. */
Value nc_push(Session *session, Value value) {
    if (session->stack.count == session->stack_capacity) {
        int capacity = session->stack_capacity < INT_MAX / 1024 ? 2 * session->stack_capacity + 64 : 0;
        Entry *larger = capacity ? realloc(session->stack.at, (size_t)capacity * sizeof *larger) : NULL;
        if (!larger) nc_check_code(session, CL_OUT_OF_HOST_MEMORY, "running a loop");
        session->stack.at = larger;
        session->stack_capacity = capacity;
    }
    Entry *entry = &session->stack.at[session->stack.count++];
    *entry = (Entry){.name = NONE};
    nc_assign(session, &entry->value, value);
    return value;
}

/* Without data, its elements are left for a kernel or a copy to write. */
Value nc_push_new(Session *session, netconv_type type, Shape shape, const void *data) {
    size_t size = nc_bytes(session, type, &shape);
    Value value = {type, shape, shape, {0, {0}}, NONE, nc_new_block(session, size), 0};
    nc_push(session, value);
    if (data) nc_write(session, value.block, 0, data, size);
    return value;
}

/* Copies a value into a new block, which is laid out for the given capacity. */
Value nc_push_copy(Session *session, Value value, Shape capacity) {
    const Shape *shape = &value.shape;
    int padded = NONE;
    if (capacity.rank != shape->rank) nc_damaged(session);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (capacity.at[axis] < shape->at[axis]) nc_damaged(session);
        if (value.capacity.at[axis] == shape->at[axis] && capacity.at[axis] == shape->at[axis]) continue;
        if (padded != NONE) { /* a rectangular copy leaves gaps along one axis only */
            if (nc_same_shape(&capacity, shape) || nc_same_shape(&value.capacity, shape)) nc_damaged(session);
            return nc_push_copy(session, nc_push_copy(session, value, *shape), capacity);
        }
        padded = axis;
    }
    Value copy = nc_push_new(session, value.type, capacity, NULL);
    size_t size = nc_bytes(session, value.type, shape), rows = 1;
    for (int axis = 0; axis < padded; axis++) rows *= (size_t)shape->at[axis];
    if (size)
        nc_copy_rows(session, &copy, nc_bytes(session, value.type, &capacity) / rows, &value,
                     nc_bytes(session, value.type, &value.capacity) / rows, size / rows, rows);
    copy.shape = *shape;
    copy.order = value.order;
    return session->stack.at[session->stack.count - 1].value = copy;
}

/* Returns the value in C order and without gaps. It may push a copy. */
Value nc_without_gaps(Session *session, Value value) {
    if (value.order.rank || !value.block) nc_damaged(session);
    return nc_same_shape(&value.shape, &value.capacity) ? value : nc_push_copy(session, value, value.shape);
}

/* Entries must get their names from the bottom up. */
void nc_name(Session *session, int position, Name name) {
    session->stack.at[position].name = name;
    session->stack.at[position].hidden = session->topmost[name];
    session->topmost[name] = position + 1;
}

Value *nc_named(Session *session, Name name) {
    if (!session->topmost[name]) nc_damaged(session);
    return &session->stack.at[session->topmost[name] - 1].value;
}

/* Drops the entries from `base` up, except for so many at the top, which have no names and move down. */
void nc_keep_top(Session *session, int base, int kept) {
    Entry *stack = session->stack.at;
    int first_kept = session->stack.count - kept;
    for (int position = first_kept - 1; position >= base; position--) {
        if (stack[position].name != NONE) session->topmost[stack[position].name] = stack[position].hidden;
        nc_release(session, stack[position].value.block);
    }
    if (kept) memmove(stack + base, stack + first_kept, (size_t)kept * sizeof *stack);
    session->stack.count = base + kept;
}

/* Reads one element back. The position counts in C order, however the value lies. */
Number nc_element(Session *session, Value value, size_t position) {
    unsigned char element[8];
    size_t indices[NETCONV_MAX_RANK], offset = 0, size = netconv_type_size(value.type);
    if (position >= nc_bytes(session, value.type, &value.shape) / size) nc_damaged(session);
    for (int axis = value.shape.rank - 1; axis >= 0; axis--) {
        indices[axis] = position % (size_t)value.shape.at[axis];
        position /= (size_t)value.shape.at[axis];
    }
    for (int depth = 0; depth < value.shape.rank; depth++) {
        int axis = value.order.rank ? value.order.at[depth] : depth;
        if (axis >= value.shape.rank) nc_damaged(session);
        offset = offset * (size_t)value.capacity.at[axis] + indices[axis];
    }
    nc_read(session, value.block, value.offset + offset * size, element, size);
    return nc_load_number(value.type, element);
}
