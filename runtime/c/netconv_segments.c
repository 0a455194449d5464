/* Runs one segment: takes the first specialization whose guards hold, attaches its buffers and launches its kernels. */
#include "netconv_internal.h"

/* The bits with which a kernel reports on the values that it has met. */
enum { FLAG_OVERFLOWED = 1, FLAG_KEPT = 2, FLAG_LOST = 4, FLAG_FAILED = 8, FLAG_MIXED = 16 };

static Specialization *choose(Session *session, const Segment *segment) {
    char shapes[400] = "";
    EACH(Specialization, s, segment->specializations)
        if (!(session->is_safe && s->has_fallback) && nc_evaluate_sizes(session, s)) return s;
    for (int at = 0; at < segment->inputs.count && at < 5; at++) {
        nc_append(shapes, sizeof shapes, "%s'%s' as ", at ? ", " : "", TEXT_OF(session, segment->inputs.at[at]));
        nc_append_shape(shapes, sizeof shapes, &nc_named(session, segment->inputs.at[at])->shape);
    }
    nc_fail(session, NETCONV_BAD_INPUT, "The plan was not compiled for %s. %s", shapes, TEXT_OF(session, segment->gap));
}

static Shape shape_of(Session *session, const Specialization *s, Shape references) {
    for (int axis = 0; axis < references.rank; axis++) references.at[axis] = nc_size(session, s, references.at[axis]);
    return references;
}

static void attach_input(Session *session, Specialization *s, const SegmentInput *input) {
    Buffer *buffer = &s->buffers.at[input->buffer];
    if (!buffer->is_used && !input->is_appended_to) return;
    Value value = *nc_named(session, input->name);
    Shape capacity = input->capacity.rank ? shape_of(session, s, input->capacity) : value.shape;
    int is_laid_out = nc_same_shape(&value.capacity, &capacity);
    if (input->is_appended_to && (!is_laid_out || value.appended_by != input->name)) {
        /* The state has outgrown its buffer, or is new. It moves for the rest of the run. */
        value = nc_push_copy(session, value, capacity);
        value.appended_by = input->name;
        nc_assign(session, nc_named(session, input->name), value);
    } else if (!is_laid_out) {
        value = nc_push_copy(session, value, capacity);
    }
    buffer->block = value.block;
    buffer->offset = value.offset;
}

/* Pushes the value that an output will be. `collect` fills in one that has no buffer of its own. */
static void push_output(Session *session, Specialization *s, const SegmentOutput *output) {
    Shape shape = shape_of(session, s, output->shape);
    if (output->buffer == NONE) {
        nc_push(session, (Value){output->type, shape, shape, {0, {0}}, NONE, NULL, 0});
    } else if (output->aliases != NONE) { /* that input itself, or the longer value that appending to it makes */
        Value value = *nc_named(session, output->aliases);
        if (shape.rank != value.shape.rank) nc_damaged(session);
        value.shape = shape;
        nc_push(session, value);
    } else {
        Value value = nc_push_new(session, output->type, shape, NULL);
        session->stack.at[session->stack.count - 1].value.order = output->order;
        if (output->has_own_buffer) {
            s->buffers.at[output->buffer].block = value.block;
            s->buffers.at[output->buffer].offset = 0;
        }
    }
}

static void collect(Session *session, const Specialization *s, const SegmentOutput *output, const Value *value) {
    if (output->buffer == NONE || output->aliases != NONE || output->has_own_buffer) return;
    const Buffer *buffer = &s->buffers.at[output->buffer];
    size_t size = nc_bytes(session, value->type, &value->shape);
    Value source = {.block = buffer->block};
    source.offset = buffer->offset + (size_t)nc_size(session, s, output->offset) * netconv_type_size(value->type);
    nc_copy_rows(session, value, size, &source, size, size, 1);
}

/* A buffer is two arguments: itself, and an offset in elements. Only those that have changed are set. */
static void set_arguments(Session *session, const Specialization *s, Launch *launch, const LaunchLoop *loop,
                          int iteration) {
    const OpenCL *cl = &session->device.cl;
    uint32_t position = 0;
    EACH(Argument, argument, launch->arguments) {
        int64_t value = nc_size(session, s, argument->value);
        if (argument->buffer != NONE) {
            const Buffer *buffer = &s->buffers.at[argument->buffer];
            if (!buffer->block) nc_damaged(session);
            if (argument->set_block != buffer->block->serial)
                nc_check_code(session,
                              cl->SetKernelArg(launch->kernel, position, sizeof(Handle), &buffer->block->memory),
                              "setting an argument");
            argument->set_block = buffer->block->serial;
            position++;
            value += (int64_t)(buffer->offset / netconv_type_size(buffer->type));
            if (loop)
                EACH(Advance, advance, loop->advances)
                    if (advance->buffer == argument->buffer)
                        value += (int64_t)iteration * nc_size(session, s, advance->elements);
        }
        int32_t narrow = (int32_t)value;
        if (argument->set_value != value)
            nc_check_code(session, cl->SetKernelArg(launch->kernel, position, sizeof narrow, &narrow),
                          "setting an argument");
        argument->set_value = value;
        position++;
    }
}

static Handle queue_for(Session *session, const Specialization *s) {
    if (session->profiled_runs) return session->profiling_queue;
    int is_brief = s->may_be_brief && s->sizes[s->is_brief].whole;
    return is_brief && session->synchronous_queue ? session->synchronous_queue : session->queue;
}

static void enqueue(Session *session, Specialization *s, Launch *launch, const LaunchLoop *loop, int iteration) {
    size_t global[3], local[3];
    if (launch->output_size >= 0 && !s->sizes[launch->output_size].whole) return; /* it is empty at these sizes */
    for (int axis = 0; axis < launch->extents.count; axis++) {
        int extent = nc_size(session, s, launch->extents.at[axis]);
        if (extent <= 0) return;
        local[axis] = (size_t)launch->local_size.at[axis];
        global[axis] = ROUND_UP((size_t)extent, local[axis]);
    }
    set_arguments(session, s, launch, loop, iteration);
    Handle queue = queue_for(session, s);
    Code code =
        session->device.cl.EnqueueNDRangeKernel(queue, launch->kernel, (uint32_t)launch->extents.count, NULL, global,
                                                local, 0, NULL, session->profiled_runs ? &session->event : NULL);
    if (code == CL_OUT_OF_DEVICE_MEMORY || code == CL_OUT_OF_HOST_MEMORY)
        nc_check_code(session, code, "running the plan");
    if (code) {
        char problem[80];
        snprintf(problem, sizeof problem, "failed to launch: the driver gives the error %d", (int)code);
        nc_blame_kernel(session, NETCONV_DEVICE_FAULT, s, launch, problem);
    }
    if (session->observer && !session->observes_merged) session->observer(session, s, (int)(launch - s->launches.at));
}

static void enqueue_separate(Session *session, Specialization *s) {
    Launch *launches = s->launches.at;
    int number = 0;
    EACH(LaunchLoop, loop, s->loops) {
        for (; number < loop->start; number++) enqueue(session, s, &launches[number], NULL, 0);
        for (int iteration = 0; iteration < nc_size(session, s, loop->iterations); iteration++)
            for (int inner = loop->start; inner < loop->stop; inner++)
                enqueue(session, s, &launches[inner], loop, iteration);
        number = loop->stop;
    }
    for (; number < s->launches.count; number++) enqueue(session, s, &launches[number], NULL, 0);
}

/* The hazards come first, since a value that has overflowed may be what put an index out of range. */
static void report_flags(Session *session, Specialization *s) {
    int32_t *flags = nc_scratch(session, (size_t)s->launches.count * sizeof *flags);
    int any = 0, narrowed = NONE, mixed = NONE, failed = NONE;
    nc_read(session, s->flags, 0, flags, (size_t)s->launches.count * sizeof *flags);
    for (int number = s->launches.count - 1; number >= 0; number--) {
        int task = s->launches.at[number].task;
        any |= flags[number];
        /* Small values matter only if the result has no others. */
        if (flags[number] & FLAG_OVERFLOWED || flags[number] == FLAG_LOST) narrowed = task;
        if (flags[number] & FLAG_MIXED) mixed = task;
        if (flags[number] & FLAG_FAILED) failed = task;
    }
    s->are_flags_clear = !any;
    if (session->ignores_flags) return;
    if (!s->has_fallback) narrowed = NONE; /* the model itself has that precision */
    if (mixed != NONE || narrowed != NONE) {
        const char *layer = TEXT_OF(session, s->layers.at[s->tasks.at[narrowed != NONE ? narrowed : mixed].layer].name);
        const char *problem =
            narrowed != NONE ? "does not fit half precision" : "has met a NaN, an infinity or an outlier";
        const char *outcome = s->has_fallback ? "so the run was repeated on slower kernels"
                                              : "which the kernel that --kernel asks for spreads to nearby outputs";
        snprintf(session->notice, sizeof session->notice, "Layer '%s' %s, %s.", layer, problem, outcome);
        if ((session->must_repeat = s->has_fallback))
            nc_fail(session, NETCONV_OK, "%s", ""); /* netconv_run tries again */
    }
    if (failed != NONE) {
        const Layer *layer = &s->layers.at[s->tasks.at[failed].layer];
        nc_fail(session, NETCONV_BAD_INPUT, "Layer '%s' (%s): %s", TEXT_OF(session, layer->name),
                TEXT_OF(session, layer->type), TEXT_OF(session, s->tasks.at[failed].failure));
    }
}

/* Merged launches find their buffers by the host's addresses. */
Launches *nc_usual_launches(const Session *session, Specialization *s) {
    int has_more_cores = s->most_cores && session->cores > s->most_cores;
    return s->merged.count && !has_more_cores && session->shares_memory ? &s->merged : &s->launches;
}

/* Finds the inputs on the stack by their names, and leaves the outputs there under theirs. */
void nc_run_segment(Session *session, const Segment *segment) {
    Specialization *s = choose(session, segment);
    int base = session->stack.count;
    int observes_each = session->observer && !session->observes_merged;
    Launches *launches = observes_each ? &s->launches : nc_usual_launches(session, s);
    nc_make_kernels(session, s, launches);
    nc_place_buffers(session, s);
    EACH(SegmentInput, input, s->inputs) attach_input(session, s, input);
    int first_output = session->stack.count;
    EACH(SegmentOutput, output, s->outputs) push_output(session, s, output);
    if (s->flags && !s->are_flags_clear) {
        size_t size = (size_t)s->launches.count * sizeof(int32_t);
        nc_write(session, s->flags, 0, memset(nc_scratch(session, size), 0, size), size);
    }
    s->are_flags_clear = 0;
    if (observes_each) session->observer(session, s, NONE);
    if (launches == &s->merged)
        EACH(Launch, launch, s->merged) enqueue(session, s, launch, NULL, 0);
    else
        enqueue_separate(session, s);
    if (queue_for(session, s) != session->synchronous_queue)
        nc_check_code(session, session->device.cl.Finish(session->queue), "running the plan");
    if (session->observes_merged) session->observer(session, s, s->launches.count);
    if (s->flags) report_flags(session, s);
    for (int at = 0; at < s->outputs.count; at++)
        collect(session, s, &s->outputs.at[at], &session->stack.at[first_output + at].value);
    nc_keep_top(session, base, s->outputs.count);
    for (int at = 0; at < s->outputs.count; at++) nc_name(session, base + at, s->outputs.at[at].name);
}
