/* Opens and closes sessions, and runs them.
 *
 * A run never changes a value of the state. It appends behind it, or writes the next value to another block. So a run
 * that fails, or that has to be repeated, loses nothing. */
#include "netconv_internal.h"

#define NO_VALUE ((Value){.block = NULL})

/* Waits first, since kernels may still be using the blocks, and the caller's memory. */
void nc_end_run(Session *session) {
    if (session->queue && !session->synchronous_queue) session->device.cl.Finish(session->queue);
    nc_keep_top(session, 0, 0);
    nc_free_spare_blocks(session, session->attempts - 2); /* a state alternates between two blocks */
}

netconv_status nc_recover(Session *session) {
    if (session->synchronous_queue) session->device.cl.Finish(session->queue); /* a segment may have been cut short */
    nc_end_run(session);
    if (session->is_out_of_memory) nc_forget_layouts(session);
    session->observer = NULL;
    session->ignores_flags = session->profiled_runs = session->observes_merged = 0;
    return session->status;
}

static void list_ports(Session *session) {
    const Plan *plan = &session->plan;
    netconv_port *port = session->input_ports = NEW(session, netconv_port, plan->inputs.count);
    EACH(Input, input, plan->inputs) {
        *port = (netconv_port){TEXT_OF(session, input->name), input->type, input->axes.rank, {0}, {0}, input->is_state};
        for (int axis = 0; axis < port->rank; axis++) {
            int extent = input->axes.at[axis];
            port->low[axis] = extent >= 0 ? extent : plan->dimensions.at[~extent].low;
            port->high[axis] = extent >= 0 ? extent : plan->dimensions.at[~extent].high;
        }
        port++;
    }
    session->output_ports = NEW(session, netconv_port, plan->outputs.count);
    EACH(Output, output, plan->outputs) {
        if (output->is_state) continue;
        port = &session->output_ports[session->output_count++];
        *port = (netconv_port){
            TEXT_OF(session, output->name), output->type, output->has_rank ? output->dims.rank : -1, {0}, {0}, 0};
        for (int axis = 0; axis < port->rank; axis++) port->low[axis] = port->high[axis] = output->dims.at[axis];
    }
}

/* The digest has touched the whole file, but most runs take only each segment's first specialization. */
static void forget_rare_weights(Session *session) {
    const Plan *plan = &session->plan;
    char *is_usual = memset(nc_scratch(session, (size_t)plan->constants.count), 0, (size_t)plan->constants.count);
    EACH(Segment, segment, plan->segments)
        if (segment->specializations.count)
            EACH(Buffer, buffer, segment->specializations.at[0].buffers)
                if (buffer->constant != NONE) is_usual[buffer->constant] = 1;
    for (int number = 0; number < plan->constants.count; number++)
        if (!is_usual[number]) nc_forget_pages(&plan->constants.at[number]);
}

static char *copy_of(Session *session, const char *text) { return strcpy(NEW(session, char, strlen(text) + 1), text); }

/* Without a path it takes the bytes, and without options it only loads them. */
static netconv_status fill(Session *session, const char *path, const void *bytes, size_t size,
                           const netconv_options *options, netconv_error *error) {
    Plan *plan = &session->plan;
    CATCH_FAILURES(session, error);
    session->label = path ? copy_of(session, path) : "The memory";
    if (path) nc_map_file(session, path);
    nc_load(session, path ? session->mapping : bytes, path ? session->mapping_size : size);
    if (path) forget_rare_weights(session);
    list_ports(session);
    if (!options) return NETCONV_OK;
    session->seed = options->seed;
    session->cache_folder = options->cache_folder ? copy_of(session, options->cache_folder) : NULL;
    session->programs = NEW(session, Handle, plan->texts.count);
    session->topmost = NEW(session, int, plan->texts.count);
    session->dimension_sizes = NEW(session, int64_t, plan->dimensions.count);
    session->state = NEW(session, Value, plan->inputs.count);
    session->returned = NEW(session, Value, plan->outputs.count);
    nc_open_device(session, options);
    EACH(Sample, sample, plan->samples)
        if (sample->warms_up && !options->skips_warm_up) nc_run_sample(session, sample);
    return NETCONV_OK;
}

static Session *new_session(netconv_error *error) {
    Session *session = calloc(1, sizeof *session);
    if (!session && error) strcpy(error->message, "The host has run out of memory.");
    return session;
}

static netconv_status open_session(const char *path, const void *bytes, size_t size, const netconv_options *options,
                                   Session **result, netconv_error *error) {
    Session *session = new_session(error);
    netconv_status status = session ? fill(session, path, bytes, size, options, error) : NETCONV_DEVICE_FAULT;
    if (status || !result) netconv_close(session);
    if (result) *result = status ? NULL : session;
    return status;
}

netconv_status netconv_open(const char *path, const netconv_options *options, Session **session, netconv_error *error) {
    const netconv_options defaults = {0};
    return open_session(path ? path : "", NULL, 0, options ? options : &defaults, session, error);
}

netconv_status netconv_open_memory(const void *bytes, size_t size, const netconv_options *options, Session **session,
                                   netconv_error *error) {
    const netconv_options defaults = {0};
    return open_session(NULL, bytes, size, options ? options : &defaults, session, error);
}

netconv_status netconv_verify(const void *bytes, size_t size, netconv_error *error) {
    return open_session(NULL, bytes, size, NULL, NULL, error);
}

static netconv_status describe(Session *session, const netconv_options *options, char *text, size_t capacity,
                               netconv_error *error) {
    CATCH_FAILURES(session, error);
    if (!capacity) nc_fail(session, NETCONV_BAD_INPUT, "The description needs more room. Give it 8 KiB.");
    nc_open_device(session, options);
    nc_describe(session, text, capacity);
    return NETCONV_OK;
}

netconv_status netconv_describe(const netconv_options *options, char *text, size_t capacity, netconv_error *error) {
    const netconv_options defaults = {0};
    Session *session = new_session(error);
    netconv_status status =
        session ? describe(session, options ? options : &defaults, text, capacity, error) : NETCONV_DEVICE_FAULT;
    netconv_close(session);
    return status;
}

static void release_kernels(const OpenCL *cl, const Launches *launches) {
    EACH(Launch, launch, *launches)
        if (launch->kernel) cl->ReleaseKernel(launch->kernel);
}

void netconv_close(Session *session) {
    if (!session) return;
    const OpenCL *cl = &session->device.cl;
    if (session->programs) { /* and so the plan is whole */
        EACH(Segment, segment, session->plan.segments)
            EACH(Specialization, s, segment->specializations) {
                release_kernels(cl, &s->launches);
                release_kernels(cl, &s->merged);
            }
        for (Name source = 0; source < session->plan.texts.count; source++)
            if (session->programs[source]) cl->ReleaseProgram(session->programs[source]);
    }
    for (Block *block = session->blocks; block; block = block->next) block->references = 0;
    nc_free_spare_blocks(session, INT64_MAX);
    if (session->profiling_queue) cl->ReleaseCommandQueue(session->profiling_queue);
    if (session->synchronous_queue) cl->ReleaseCommandQueue(session->synchronous_queue);
    if (session->queue) cl->ReleaseCommandQueue(session->queue);
    if (session->context) cl->ReleaseContext(session->context);
    nc_unmap_file(session);
    nc_free_allocations(session);
    free(session->stack.at);
    free(session);
}

int netconv_input_count(const Session *session) { return session->plan.inputs.count; }
int netconv_output_count(const Session *session) { return session->output_count; }
const char *netconv_device_name(const Session *session) { return session->device.name; }
const char *netconv_notice(const Session *session) { return session->notice; }

const netconv_port *netconv_input(const Session *session, int position) {
    return position >= 0 && position < session->plan.inputs.count ? &session->input_ports[position] : NULL;
}

const netconv_port *netconv_output(const Session *session, int position) {
    return position >= 0 && position < session->output_count ? &session->output_ports[position] : NULL;
}

/* Leaves all the plan's outputs on top of the stack, above the inputs. */
void nc_attempt(Session *session, const netconv_tensor *inputs, int count, uint64_t seed, uint64_t run) {
    session->attempts++;
    session->random_key = nc_mix(nc_mix(0, seed), run);
    nc_push_inputs(session, inputs, count);
    nc_run_steps(session, &session->plan.main, 0);
}

/* Checks the caller's buffer, and replaces the value on the stack by one that can be handed over. That is done for all
 * outputs before any is written, since the caller may give one buffer for an input and for an output. */
static void make_ready(Session *session, const char *name, int position, const netconv_tensor *tensor) {
    int base = session->stack.count;
    Value value = nc_without_gaps(session, session->stack.at[position].value);
    size_t size = nc_bytes(session, value.type, &value.shape);
    if (tensor->buffer && nc_borrow_buffer(session, tensor->buffer)->size < size)
        nc_fail(session, NETCONV_BAD_INPUT, "The buffer for '%s' is too small. It needs %.0f bytes.", name,
                (double)size);
    if (value.block->is_borrowed) value = nc_push_copy(session, value, value.shape);
    nc_assign(session, &session->stack.at[position].value, value);
    nc_keep_top(session, base, 0);
}

/* Fills in the caller's tensor, and pushes the value that keeps its data valid. */
static void hand_over(Session *session, const char *name, Value value, netconv_tensor *tensor) {
    size_t size = nc_bytes(session, value.type, &value.shape);
    *tensor = (netconv_tensor){name, value.type, value.shape.rank, {0}, NULL, tensor->buffer};
    for (int axis = 0; axis < value.shape.rank; axis++) tensor->shape[axis] = value.shape.at[axis];
    if (tensor->buffer) {
        Value target = {.block = nc_borrow_buffer(session, tensor->buffer)};
        nc_copy_rows(session, &target, size, &value, size, size, 1);
        value = NO_VALUE;
    } else {
        Block *block = value.block;
        if (value.offset > block->size || size > block->size - value.offset) nc_damaged(session);
        if (!block->host && !block->allocation && !(block->allocation = malloc(block->size)))
            nc_check_code(session, CL_OUT_OF_HOST_MEMORY, "reading a result");
        unsigned char *data = (block->host ? block->host : (unsigned char *)block->allocation) + value.offset;
        if (!block->host) nc_read(session, block, value.offset, data, size);
        tensor->data = data;
    }
    nc_push(session, value);
}

/* Pushes the state's next value, in memory that neither the caller nor another state can write to. */
static void push_next_state(Session *session, const Input *input, int first_output) {
    int base = session->stack.count, is_unchanged = input->next_output == NONE;
    Value value = is_unchanged ? NO_VALUE : session->stack.at[first_output + input->next_output].value;
    EACH(Shape, shape, input->unchanged_shapes) is_unchanged |= nc_same_shape(shape, &value.shape);
    if (is_unchanged) value = *nc_named(session, input->name);
    int fits = value.block && value.type == input->type && value.shape.rank == input->axes.rank;
    for (int axis = 0; fits && axis < value.shape.rank; axis++) {
        int extent = input->axes.at[axis];
        fits = extent < 0 || extent == value.shape.at[axis];
    }
    if (!fits)
        nc_fail(session, NETCONV_BAD_INPUT, "The state '%s' cannot take its next value, which has another shape.",
                TEXT_OF(session, input->name));
    if (value.block->is_borrowed || (value.appended_by != NONE && value.appended_by != input->name))
        value = nc_push_copy(session, value, value.shape);
    nc_push(session, value);
    nc_keep_top(session, base, 1);
}

static netconv_status try_run(Session *session, const netconv_tensor *inputs, int input_count, netconv_tensor *outputs,
                              netconv_error *error) {
    const Plan *plan = &session->plan;
    CATCH_FAILURES(session, error);
    if ((input_count > 0 && !inputs) || (session->output_count && !outputs))
        nc_fail(session, NETCONV_BAD_INPUT, "The inputs or the outputs are NULL.");
    nc_attempt(session, inputs, input_count, session->seed, session->runs + 1);
    int first_output = session->stack.count - plan->outputs.count, kept = session->stack.count;
    EACH(Input, input, plan->inputs)
        if (input->is_state) push_next_state(session, input, first_output);
    for (int number = 0, position = 0; number < plan->outputs.count; number++)
        if (!plan->outputs.at[number].is_state)
            make_ready(session, TEXT_OF(session, plan->outputs.at[number].name), first_output + number,
                       &outputs[position++]);
    for (int number = 0, position = 0; number < plan->outputs.count; number++)
        if (!plan->outputs.at[number].is_state)
            hand_over(session, TEXT_OF(session, plan->outputs.at[number].name),
                      session->stack.at[first_output + number].value, &outputs[position++]);
    if (!session->synchronous_queue)
        nc_check_code(session, session->device.cl.Finish(session->queue), "running the plan");
    for (int number = 0; number < plan->inputs.count; number++)
        if (plan->inputs.at[number].is_state)
            nc_assign(session, &session->state[number], session->stack.at[kept++].value);
    for (int position = 0; position < session->output_count; position++)
        nc_assign(session, &session->returned[position], session->stack.at[kept++].value);
    session->runs++;
    nc_end_run(session);
    return NETCONV_OK;
}

netconv_status netconv_run(Session *session, const netconv_tensor *inputs, int input_count, netconv_tensor *outputs,
                           netconv_error *error) {
    session->notice[0] = 0;
    session->is_safe = 0;
    for (int has_freed_memory = 0;;) {
        session->must_repeat = 0;
        netconv_status status = try_run(session, inputs, input_count, outputs, error);
        if (session->must_repeat)
            session->is_safe = 1;
        else if (!session->is_out_of_memory || has_freed_memory++)
            return status;
    }
}

netconv_status netconv_read_state(Session *session, const char *name, netconv_tensor *state, netconv_error *error) {
    CATCH_FAILURES(session, error);
    for (int number = 0; name && number < session->plan.inputs.count; number++) {
        const netconv_port *port = &session->input_ports[number];
        if (!port->is_state || strcmp(port->name, name)) continue;
        if (!session->state[number].block)
            nc_fail(session, NETCONV_BAD_INPUT, "The state '%s' has no value until a run has succeeded.", name);
        nc_push(session, session->state[number]);
        make_ready(session, name, 0, state);
        hand_over(session, port->name, session->stack.at[0].value, state);
        nc_assign(session, &session->state_returned, session->stack.at[1].value);
        nc_end_run(session);
        return NETCONV_OK;
    }
    nc_fail(session, NETCONV_BAD_INPUT, "There is no state '%s'.", name ? name : "");
}

void netconv_reset(Session *session) {
    for (int number = 0; number < session->plan.inputs.count; number++)
        nc_assign(session, &session->state[number], NO_VALUE);
    session->runs = 0;
}
