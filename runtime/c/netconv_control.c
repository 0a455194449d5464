/* Goes through a plan's steps, and directs its branches and loops. Each step leaves its outputs on top of the stack. */
#include "netconv_internal.h"

static NO_RETURN void refuse(Session *session, const Step *step, const char *problem) {
    nc_fail(session, NETCONV_BAD_INPUT, "Layer '%s' (%s): %s.", TEXT_OF(session, step->name),
            TEXT_OF(session, step->op), problem);
}

/* SplitMix64. Random operators draw from the seed, the number of the run and the iterations of the enclosing loops. */
uint64_t nc_mix(uint64_t mixed, uint64_t number) {
    mixed += number + UINT64_C(0x9E3779B97F4A7C15);
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94D049BB133111EB);
    return mixed ^ mixed >> 31;
}

static Value at(const Session *session, int position) { return session->stack.at[position].value; }

static int has_input(const Session *session, const Step *step, int position) {
    return position < step->inputs.count && session->plan.texts.at[step->inputs.at[position]].length;
}

static Value input(Session *session, const Step *step, int position) {
    if (!has_input(session, step, position)) nc_damaged(session);
    return *nc_named(session, step->inputs.at[position]);
}

static int64_t single(Session *session, const Step *step, Value value) {
    if (nc_bytes(session, value.type, &value.shape) != netconv_type_size(value.type))
        refuse(session, step, "a condition, a count or a position must be a single value");
    return nc_element(session, value, 0).whole;
}

/* One element of an attribute. One that is left out is 0. */
static int attribute(const Session *session, const Step *step, const char *name, int position) {
    EACH(Attribute, each, step->attributes)
        if (!strcmp(TEXT_OF(session, each->name), name) && position < each->values.count)
            return each->values.at[position];
    return 0;
}

static int counted_from_start(Session *session, const Step *step, int axis, int rank) {
    if (axis < -rank || axis >= rank || rank > NETCONV_MAX_RANK) refuse(session, step, "it has no such axis");
    return axis < 0 ? axis + rank : axis;
}

/* Copies between a tensor and its slice at one index of an axis, which that slice lacks. */
static void copy_slice(Session *session, Value whole, int axis, int index, Value slice, int into_whole) {
    size_t size = nc_bytes(session, slice.type, &slice.shape), rows = 1;
    for (int outer = 0; outer < axis; outer++) rows *= (size_t)whole.shape.at[outer];
    if (!size) return;
    size_t width = size / rows, pitch = width * (size_t)whole.shape.at[axis];
    whole.offset += (size_t)index * width;
    if (into_whole)
        nc_copy_rows(session, &whole, pitch, &slice, width, width, rows);
    else
        nc_copy_rows(session, &slice, width, &whole, pitch, width, rows);
}

/* While a loop runs, the stack has the gathered values of each iteration so far, and above them the carried ones. */
typedef struct {
    const Step *step;
    int base, carried, gathered, iterations;
} Loop;

/* The arguments are on top of the stack. Returns the condition, which a Loop's body gives first and a Scan's does not.
 */
static int iterate(Session *session, Loop *loop, int argument_count) {
    int has_condition = loop->step->kind == RUN_LOOP, first = session->stack.count - argument_count;
    uint64_t outer_key = session->random_key;
    if (argument_count != loop->step->body->parameters.count)
        refuse(session, loop->step, "its body takes another number of inputs");
    session->random_key = nc_mix(outer_key, (uint64_t)loop->iterations);
    nc_run_steps(session, loop->step->body, argument_count);
    session->random_key = outer_key;
    int goes_on = !has_condition || single(session, loop->step, at(session, first));
    for (int n = 0; n < loop->gathered; n++) nc_push(session, at(session, first + has_condition + loop->carried + n));
    for (int n = 0; n < loop->carried; n++) nc_push(session, at(session, first + has_condition + n));
    nc_keep_top(session, first - loop->carried, loop->gathered + loop->carried);
    if (++loop->iterations == INT_MAX) refuse(session, loop->step, "it does not end");
    return goes_on;
}

static void push_carried(Session *session, const Loop *loop) {
    for (int n = 0; n < loop->carried; n++)
        nc_push(session, at(session, loop->base + loop->iterations * loop->gathered + n));
}

/* Pushes what the iterations have given as one of the gathered outputs, stacked along a new axis. */
static void push_stacked(Session *session, const Loop *loop, int output, int axis, int is_reversed) {
    const Steps *body = loop->step->body;
    int position = body->outputs.count - loop->gathered + output;
    if (position >= body->output_types.count) nc_damaged(session);
    TensorType part = body->output_types.at[position];
    if (loop->iterations)
        part = (TensorType){at(session, loop->base + output).type, at(session, loop->base + output).shape};
    Shape shape = {part.shape.rank + 1, {0}};
    axis = counted_from_start(session, loop->step, axis, shape.rank);
    for (int n = 0; n < shape.rank; n++) shape.at[n] = n == axis ? loop->iterations : part.shape.at[n - (n > axis)];
    Value whole = nc_push_new(session, part.type, shape, NULL);
    int height = session->stack.count;
    for (int n = 0; n < loop->iterations; n++) {
        Value slice = nc_without_gaps(session, at(session, loop->base + n * loop->gathered + output));
        if (slice.type != part.type || !nc_same_shape(&slice.shape, &part.shape))
            refuse(session, loop->step, "its iterations give tensors of different shapes, which cannot be joined");
        copy_slice(session, whole, axis, is_reversed ? loop->iterations - 1 - n : n, slice, 1);
        nc_keep_top(session, height, 0);
    }
}

static void finish_loop(Session *session, const Loop *loop) {
    push_carried(session, loop);
    for (int n = 0; n < loop->gathered; n++)
        push_stacked(session, loop, n, attribute(session, loop->step, "scan_output_axes", n),
                     attribute(session, loop->step, "scan_output_directions", n));
    nc_keep_top(session, loop->base, loop->carried + loop->gathered);
}

/* Pushes the counter or the condition, which some exporters declare as vectors. */
static void push_scalar(Session *session, const Steps *body, int position, netconv_type type, int64_t number) {
    Shape shape = {position < body->parameter_ranks.count ? body->parameter_ranks.at[position] : 0, {0}};
    for (int axis = 0; axis < shape.rank; axis++) shape.at[axis] = 1;
    nc_push_new(session, type, shape, &number);
}

/* As in other engines, the body's condition counts even if the Loop itself has none. */
static void run_loop(Session *session, const Step *step) {
    int carried = step->inputs.count > 2 ? step->inputs.count - 2 : 0;
    Loop loop = {step, session->stack.count, carried, step->body->outputs.count - 1 - carried, 0};
    if (loop.gathered < 0) refuse(session, step, "its body must give a condition, and each value that it carries");
    int64_t limit = has_input(session, step, 0) ? single(session, step, input(session, step, 0)) : INT64_MAX;
    int goes_on = !has_input(session, step, 1) || single(session, step, input(session, step, 1));
    for (int n = 0; n < carried; n++) nc_push(session, input(session, step, 2 + n));
    while (goes_on && loop.iterations < limit) {
        push_scalar(session, step->body, 0, NETCONV_INT64, loop.iterations);
        push_scalar(session, step->body, 1, NETCONV_BOOL, 1);
        push_carried(session, &loop);
        goes_on = iterate(session, &loop, 2 + carried);
    }
    finish_loop(session, &loop);
}

static void run_scan(Session *session, const Step *step) {
    int scanned = attribute(session, step, "num_scan_inputs", 0), first = session->stack.count, length = 0;
    if (scanned < 0 || scanned > step->inputs.count) nc_damaged(session);
    int carried = step->inputs.count - scanned;
    for (int n = 0; n < scanned; n++) {
        Value whole = nc_push(session, nc_without_gaps(session, input(session, step, carried + n)));
        nc_keep_top(session, first + n, 1);
        int extent = whole.shape.at[counted_from_start(session, step, attribute(session, step, "scan_input_axes", n),
                                                       whole.shape.rank)];
        if (n && extent != length) refuse(session, step, "its inputs have different lengths, which must be equal");
        length = extent;
    }
    Loop loop = {step, session->stack.count, carried, step->body->outputs.count - carried, 0};
    if (loop.gathered < 0) refuse(session, step, "its body must give each value that it carries");
    for (int n = 0; n < carried; n++) nc_push(session, input(session, step, n));
    while (loop.iterations < length) {
        push_carried(session, &loop);
        for (int n = 0; n < scanned; n++) {
            Value whole = at(session, first + n);
            Shape shape = {whole.shape.rank - 1, {0}};
            int axis =
                counted_from_start(session, step, attribute(session, step, "scan_input_axes", n), whole.shape.rank);
            int index =
                attribute(session, step, "scan_input_directions", n) ? length - 1 - loop.iterations : loop.iterations;
            for (int own = 0; own < shape.rank; own++) shape.at[own] = whole.shape.at[own + (own >= axis)];
            copy_slice(session, whole, axis, index, nc_push_new(session, whole.type, shape, NULL), 0);
        }
        iterate(session, &loop, carried + scanned);
    }
    finish_loop(session, &loop);
    nc_keep_top(session, first, carried + loop.gathered);
}

static void run_control(Session *session, const Step *step) {
    int base = session->stack.count;
    switch (step->kind) {
    case RUN_IDENTITY: nc_push(session, input(session, step, 0)); break;
    case RUN_IF:
        nc_run_steps(session, single(session, step, input(session, step, 0)) ? step->body : step->other_body, 0);
        break;
    case RUN_LOOP: run_loop(session, step); break;
    default: run_scan(session, step);
    }
    for (int n = 0; n < step->outputs.count && base + n < session->stack.count; n++)
        nc_name(session, base + n, step->outputs.at[n]);
}

/* Takes the arguments from the top of the stack, and leaves the outputs in their place. */
void nc_run_steps(Session *session, const Steps *steps, int argument_count) {
    int base = session->stack.count - argument_count;
    for (int n = 0; n < argument_count; n++) nc_name(session, base + n, steps->parameters.at[n]);
    EACH(Step, step, steps->steps) {
        if (step->kind == RUN_SEGMENT)
            nc_run_segment(session, &session->plan.segments.at[step->segment]);
        else
            run_control(session, step);
    }
    EACH(Name, output, steps->outputs) nc_push(session, *nc_named(session, *output));
    nc_keep_top(session, base, steps->outputs.count);
}
