/* Checks a run's inputs against the plan's signature, and puts them on the stack with the state. */
#include "netconv_internal.h"

#define LEAST_BORROWED_BYTES (1 << 16) /* copying less is faster than making a buffer */
#define MOST_LISTED 8

static void append_range(char *text, size_t capacity, const Dimension *dimension) {
    nc_append(text, capacity, dimension->low < dimension->high ? "%d:%d" : "%d", dimension->low, dimension->high);
    if (dimension->low < dimension->high && dimension->step > 1) nc_append(text, capacity, ":%d", dimension->step);
}

static NO_RETURN void refuse(Session *session, const char *format, const char *name, const char *found) {
    const Plan *plan = &session->plan;
    char problem[400], expected[600] = "";
    snprintf(problem, sizeof problem, format, name, found);
    for (int number = 0; number < plan->inputs.count && number < MOST_LISTED; number++) {
        const Input *input = &plan->inputs.at[number];
        nc_append(expected, sizeof expected, "%s'%s' %s[", number ? ", " : "", TEXT_OF(session, input->name),
                  netconv_type_name(input->type));
        for (int axis = 0; axis < input->axes.rank; axis++) {
            int extent = input->axes.at[axis];
            nc_append(expected, sizeof expected, axis ? ", " : "");
            if (extent >= 0)
                nc_append(expected, sizeof expected, "%d", extent);
            else
                append_range(expected, sizeof expected, &plan->dimensions.at[~extent]);
        }
        nc_append(expected, sizeof expected, "]");
    }
    if (plan->inputs.count > MOST_LISTED)
        nc_append(expected, sizeof expected, " and %d more", plan->inputs.count - MOST_LISTED);
    nc_fail(session, NETCONV_BAD_INPUT, "%s The plan expects %s.", problem, *expected ? expected : "no input");
}

/* Returns the number of the plan's input that a tensor is. Its position does not count the states before it. */
static int identify(Session *session, const netconv_tensor *tensor, int position) {
    for (int number = 0; number < session->plan.inputs.count; number++) {
        const netconv_port *port = &session->input_ports[number];
        if (tensor->name ? !strcmp(tensor->name, port->name) : !port->is_state && !position--) return number;
    }
    refuse(session, tensor->name ? "There is no input '%s'." : "There are too many inputs.", tensor->name, NULL);
}

static Shape checked_shape(Session *session, const Input *input, const netconv_tensor *tensor) {
    Shape shape = {tensor->rank, {0}};
    char found[400] = "";
    int fits = tensor->type == input->type && tensor->rank == input->axes.rank;
    for (int axis = 0; fits && axis < tensor->rank; axis++) {
        int64_t extent = tensor->shape[axis];
        fits = input->axes.at[axis] >= 0 ? extent == input->axes.at[axis] : extent >= 0 && extent <= INT_MAX;
        shape.at[axis] = fits ? (int)extent : 0;
    }
    if (fits) return shape;
    nc_append(found, sizeof found, "%s[", netconv_type_name(tensor->type));
    for (int axis = 0; axis < tensor->rank && axis < NETCONV_MAX_RANK; axis++)
        nc_append(found, sizeof found, axis ? ", %.0f" : "%.0f", (double)tensor->shape[axis]);
    refuse(session, "The input '%s' is %s].", TEXT_OF(session, input->name), found);
}

/* Notes the size of each dimension that the input has. `advice` is for a failure that a held state may have caused. */
static void note_sizes(Session *session, const Input *input, const Shape *shape, const char *advice) {
    if (shape->rank != input->axes.rank) nc_damaged(session);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (input->axes.at[axis] >= 0) continue;
        const Dimension *dimension = &session->plan.dimensions.at[~input->axes.at[axis]];
        int64_t *known = &session->dimension_sizes[~input->axes.at[axis]];
        int extent = shape->at[axis];
        int is_in_range =
            dimension->low <= extent && extent <= dimension->high && (extent - dimension->low) % dimension->step == 0;
        if (*known == extent || (*known == NONE && is_in_range)) {
            *known = extent;
            continue;
        }
        char text[800] = "";
        nc_append(text, sizeof text, "The input '%s' is ", TEXT_OF(session, input->name));
        nc_append_shape(text, sizeof text, shape);
        nc_append(text, sizeof text, ", so '%s' is %d, but ", TEXT_OF(session, dimension->name), extent);
        if (*known != NONE)
            nc_fail(session, NETCONV_BAD_INPUT,
                    "%sit is %d in another. They must be equal, unless you compile with a range for each axis, as in "
                    "--input-shape 'INPUT[1]=1:64'.%s",
                    text, (int)*known, advice);
        nc_append(text, sizeof text, "the plan was compiled for the range ");
        append_range(text, sizeof text, dimension);
        nc_fail(session, NETCONV_BAD_INPUT, "%s. Compile it with a wider --input-shape.%s", text, advice);
    }
}

static void check_sums(Session *session, const char *advice) {
    const int64_t *sizes = session->dimension_sizes;
    EACH(Dimension, dimension, session->plan.dimensions) {
        int64_t size = sizes[dimension - session->plan.dimensions.at], total = dimension->constant;
        EACH(int, term, dimension->terms) total += sizes[*term];
        if (dimension->terms.count && size != total)
            nc_fail(session, NETCONV_BAD_INPUT, "'%s' is %d, but the other inputs and the state make it %.0f.%s",
                    TEXT_OF(session, dimension->name), (int)size, (double)total, advice);
    }
}

static void push_given(Session *session, const Input *input, const netconv_tensor *tensor, Shape shape) {
    const char *name = TEXT_OF(session, input->name);
    const void *data = tensor->data;
    size_t size = nc_bytes(session, input->type, &shape);
    Value value = {input->type, shape, shape, {0, {0}}, NONE, NULL, 0};
    if (tensor->buffer) {
        value.block = nc_borrow_buffer(session, tensor->buffer);
        if (value.block->size < size)
            nc_fail(session, NETCONV_BAD_INPUT, "The buffer of '%s' is too small for its shape.", name);
    } else if (size && !data) {
        nc_fail(session, NETCONV_BAD_INPUT, "The input '%s' has neither data nor a buffer.", name);
    } else if (input->type == NETCONV_BOOL) { /* kernels take true for 1, while a mask may hold 255 */
        unsigned char *truths = nc_scratch(session, size);
        for (size_t at = 0; at < size; at++) truths[at] = ((const unsigned char *)data)[at] != 0;
        data = truths;
    } else if (size >= LEAST_BORROWED_BYTES && session->shares_memory && session->plan.allows_zero_copy
               && (uintptr_t)data % netconv_type_size(input->type) == 0) {
        value.block = nc_borrow_memory(session, data, size, &value.offset);
    }
    if (value.block)
        nc_push(session, value);
    else
        nc_push_new(session, input->type, shape, data);
}

static void push_first_state(Session *session, const Input *input, const char *advice) {
    Shape shape = input->first_axes;
    if (!input->is_state || !input->has_first_axes)
        refuse(session,
               input->is_state ? "The state '%s' has no value yet. Give it as an input once."
                               : "The input '%s' is missing.",
               TEXT_OF(session, input->name), NULL);
    for (int axis = 0; axis < shape.rank; axis++) {
        int number = ~shape.at[axis];
        if (number < 0) continue;
        int64_t known = session->dimension_sizes[number];
        shape.at[axis] = known == NONE ? session->plan.dimensions.at[number].low : (int)known;
    }
    note_sizes(session, input, &shape, advice);
    size_t size = nc_bytes(session, input->type, &shape);
    nc_push_new(session, input->type, shape, memset(nc_scratch(session, size), 0, size));
}

/* The stack must be empty. Afterwards it has every input, and the constants that steps read, under their names. */
void nc_push_inputs(Session *session, const netconv_tensor *tensors, int count) {
    Plan *plan = &session->plan;
    const char *advice = "";
    for (int number = 0; number < plan->dimensions.count; number++) session->dimension_sizes[number] = NONE;
    for (int position = 0, ordinary = 0; position < count; position++) {
        const Input *input = &plan->inputs.at[identify(session, &tensors[position], ordinary)];
        ordinary += !input->is_state;
        if (session->topmost[input->name])
            refuse(session, "The input '%s' is given twice.", TEXT_OF(session, input->name), NULL);
        Shape shape = checked_shape(session, input, &tensors[position]);
        note_sizes(session, input, &shape, advice);
        push_given(session, input, &tensors[position], shape);
        nc_name(session, session->stack.count - 1, input->name);
    }
    for (int number = 0; number < plan->inputs.count; number++) {
        const Input *input = &plan->inputs.at[number];
        if (session->topmost[input->name] || !session->state[number].block) continue;
        advice = " If the state of the last run does not fit these inputs, reset it.";
        note_sizes(session, input, &session->state[number].shape, advice);
        nc_push(session, session->state[number]);
        nc_name(session, session->stack.count - 1, input->name);
    }
    EACH(Input, input, plan->inputs) {
        if (session->topmost[input->name]) continue;
        push_first_state(session, input, advice);
        nc_name(session, session->stack.count - 1, input->name);
    }
    check_sums(session, advice);
    EACH(NamedConstant, named, plan->named_constants) {
        Constant *constant = &plan->constants.at[named->constant];
        Block *block = nc_constant_block(session, constant);
        nc_push(session, (Value){constant->type, constant->shape, constant->shape, {0, {0}}, NONE, block, 0});
        nc_name(session, session->stack.count - 1, named->name);
    }
}
