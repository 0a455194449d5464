/* Runs the plan's samples, checks each layer against its fingerprint, and times the layers. */
#include "netconv_internal.h"

#define HUGE_VALUE 1e30 /* masks hold such values, which would drown all others */

static void fill_sample(Session *session, Sample *sample, netconv_tensor *inputs) {
    for (int number = 0; number < sample->inputs.count; number++) {
        SampleInput *given = &sample->inputs.at[number];
        const Constant *pattern = &session->plan.constants.at[given->pattern];
        size_t size = nc_bytes(session, pattern->type, &given->shape);
        if (size && !pattern->size) nc_damaged(session);
        if (!given->data) {
            unsigned char *data = given->data = NEW(session, unsigned char, size);
            for (size_t at = 0; at < size; at += pattern->size)
                memcpy(data + at, pattern->bytes, size - at < pattern->size ? size - at : pattern->size);
        }
        inputs[number] = (netconv_tensor){
            session->input_ports[number].name, pattern->type, given->shape.rank, {0}, given->data, NULL};
        for (int axis = 0; axis < given->shape.rank; axis++) inputs[number].shape[axis] = given->shape.at[axis];
    }
}

/* It runs as it did when the plan was compiled: with the first random numbers of the seed 0, and just once. */
void nc_run_sample(Session *session, Sample *sample) {
    if (!session->sample_inputs) session->sample_inputs = NEW(session, netconv_tensor, session->plan.inputs.count);
    fill_sample(session, sample, session->sample_inputs);
    session->is_safe = sample->is_safe;
    session->ignores_flags = 1;
    nc_attempt(session, session->sample_inputs, sample->inputs.count, 0, 1);
    session->ignores_flags = 0;
    nc_end_run(session);
}

static void require_samples(Session *session) {
    if (!session->plan.samples.count)
        nc_fail(session, NETCONV_BAD_INPUT,
                "%s: the plan has no sample. Compile it without --no-check, on a machine that has "
                "an OpenCL device.",
                session->label);
}

netconv_status netconv_sample(Session *session, netconv_tensor *inputs, netconv_error *error) {
    CATCH_FAILURES(session, error);
    require_samples(session);
    fill_sample(session, session->plan.samples.at, inputs);
    return NETCONV_OK;
}

/* Each element goes into one of the sums, with a sign, and a hash of its position chooses both. The distance between
 * two tensors' sums is then close to the distance between the tensors. Returns that distance from the fingerprint. */
static double distance_from(Session *session, const Fingerprint *expected) {
    const Buffer *buffer = &expected->specialization->buffers.at[expected->buffer];
    const int *shape = expected->shape.at, *strides = expected->strides.at;
    size_t item = netconv_type_size(buffer->type);
    double count = 1, first = expected->offset, last = first, sums[FINGERPRINT_SUMS] = {0}, squares = 0;
    for (int axis = 0; axis < expected->shape.count; axis++) {
        count *= shape[axis];
        *(strides[axis] < 0 ? &first : &last) += (shape[axis] - 1.0) * strides[axis];
    }
    if (count < 1 || count > INT_MAX || first < 0 || !buffer->block) nc_damaged(session);
    /* A count that depends on data may have come out smaller. */
    if (last >= nc_size(session, expected->specialization, buffer->size)) return INFINITY;
    size_t size = (size_t)(last - first + 1) * item;
    unsigned char *span = nc_scratch(session, size);
    nc_read(session, buffer->block, buffer->offset + (size_t)first * item, span, size);
    for (uint32_t position = 0; position < count; position++) {
        int64_t offset = expected->offset - (int64_t)first;
        uint32_t rest = position, hash = position * 0x9E3779B1u;
        for (int axis = expected->shape.count - 1; axis >= 0; rest /= (uint32_t)shape[axis--])
            offset += (int64_t)(rest % (uint32_t)shape[axis]) * strides[axis];
        double element = nc_load_number(buffer->type, span + (size_t)offset * item).real;
        if (!(fabs(element) < HUGE_VALUE)) element = isnan(element) ? 2 : element < 0 ? -1 : 1;
        hash = (hash ^ hash >> 15) * 0x85EBCA6Bu >> 28;
        sums[hash % FINGERPRINT_SUMS] += hash < FINGERPRINT_SUMS ? element : -element;
    }
    for (int sum = 0; sum < FINGERPRINT_SUMS; sum++) squares += pow(sums[sum] - expected->sums[sum], 2);
    return sqrt(squares);
}

static void compare(Session *session, const Fingerprint *expected, const Launch *blamed) {
    double distance = distance_from(session, expected);
    char problem[300];
    snprintf(
        problem, sizeof problem, "gives a wrong result on this driver, at %.3g times the tolerance%s",
        distance / expected->tolerance,
        session->plan.is_validated ? "" : " (or did where the plan was compiled, since it was not validated there)");
    if (distance > expected->tolerance)
        nc_blame_kernel(session, NETCONV_MISMATCH, expected->specialization, blamed, problem);
}

static void compare_layer(Session *session, Specialization *s, int launch) {
    const Fingerprint *expected = session->next_fingerprint;
    if (expected == session->last_fingerprint || expected->specialization != s || expected->launch != launch) return;
    nc_check_code(session, session->device.cl.Finish(session->queue), "running the plan");
    compare(session, session->next_fingerprint++, &s->launches.at[launch]);
}

/* Whether the fingerprint is of one of the segment's outputs, as that is after the last launch. */
static int is_final(const Fingerprint *fingerprint) {
    const Specialization *s = fingerprint->specialization;
    for (int later = fingerprint->launch + 1; later < s->launches.count; later++)
        EACH(Argument, argument, s->launches.at[later].arguments)
            if (argument->buffer == fingerprint->buffer) return 0;
    EACH(SegmentOutput, output, s->outputs)
        if (output->buffer == fingerprint->buffer) return 1;
    return 0;
}

static void compare_outputs(Session *session, Specialization *s, int launch) {
    (void)launch;
    while (session->next_fingerprint != session->last_fingerprint && session->next_fingerprint->specialization == s) {
        const Fingerprint *expected = session->next_fingerprint++;
        if (nc_usual_launches(session, s) == &s->merged && is_final(expected)) compare(session, expected, s->merged.at);
    }
}

netconv_status netconv_check(Session *session, int *compared, netconv_error *error) {
    CATCH_FAILURES(session, error);
    int count = 0, merges = 0;
    EACH(Segment, segment, session->plan.segments)
        EACH(Specialization, s, segment->specializations) {
            nc_make_kernels(session, s, &s->launches);
            nc_make_kernels(session, s, nc_usual_launches(session, s));
            merges |= nc_usual_launches(session, s) == &s->merged;
        }
    require_samples(session);
    EACH(Sample, sample, session->plan.samples) {
        session->observer = compare_layer;
        session->next_fingerprint = sample->fingerprints.at;
        session->last_fingerprint = sample->fingerprints.at + sample->fingerprints.count;
        nc_run_sample(session, sample);
        const Fingerprint *missed = session->next_fingerprint;
        if (missed != session->last_fingerprint)
            nc_blame_kernel(session, NETCONV_MISMATCH, missed->specialization,
                            &missed->specialization->launches.at[missed->launch],
                            "did not run, so a count or a condition before it differs on this driver");
        count += sample->fingerprints.count;
        if (!merges) continue;
        /* Merged launches are programs of their own, of which only the outputs can be seen. */
        session->observer = compare_outputs;
        session->observes_merged = 1;
        session->next_fingerprint = sample->fingerprints.at;
        nc_run_sample(session, sample);
        session->observes_merged = 0;
    }
    session->observer = NULL;
    if (compared) *compared = count;
    return NETCONV_OK;
}

/* It waits for each launch, so a layer's time has no part of another's. */
static void time_layer(Session *session, Specialization *s, int launch) {
    const OpenCL *cl = &session->device.cl;
    uint64_t start = 0, end = 0;
    if (launch == NONE) { /* the segment starts, and its inputs may still be on their way */
        nc_check_code(session, cl->Finish(session->queue), "timing the plan");
        EACH(Layer, layer, s->layers)
            if (!layer->times) layer->times = NEW(session, double, session->profiled_runs);
        return;
    }
    Code code = cl->Finish(session->profiling_queue);
    if (!code) code = cl->GetEventProfilingInfo(session->event, CL_PROFILING_COMMAND_START, sizeof start, &start, NULL);
    if (!code) code = cl->GetEventProfilingInfo(session->event, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL);
    cl->ReleaseEvent(session->event);
    nc_check_code(session, code, "timing the plan");
    s->layers.at[s->tasks.at[s->launches.at[launch].task].layer].times[session->profiled_run] +=
        (double)(end - start) / 1e6;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static netconv_layer timed_layer(Session *session, const Specialization *s, const Layer *layer, int runs) {
    netconv_layer timed = {TEXT_OF(session, layer->name),
                           TEXT_OF(session, layer->type),
                           TEXT_OF(session, layer->status),
                           TEXT_OF(session, layer->reason),
                           "",
                           NEW(session, const char *, layer->sources.count),
                           0,
                           0};
    EACH(Name, source, layer->sources) timed.sources[timed.source_count++] = TEXT_OF(session, *source);
    EACH(Task, task, s->tasks)
        if (&s->layers.at[task->layer] == layer) timed.kernel = TEXT_OF(session, task->kernel);
    qsort(layer->times, (size_t)runs, sizeof *layer->times, ascending);
    timed.device_ms = (layer->times[(runs - 1) / 2] + layer->times[runs / 2]) / 2;
    return timed;
}

#define EACH_LAYER(plan)                                  \
    EACH(Segment, segment, (plan).segments)               \
        EACH(Specialization, s, segment->specializations) \
            EACH(Layer, layer, s->layers)

netconv_status netconv_profile(Session *session, const netconv_tensor *inputs, int input_count, int runs,
                               const netconv_layer **layers, int *layer_count, netconv_error *error) {
    CATCH_FAILURES(session, error);
    Code code = 0;
    if (runs < 1) nc_fail(session, NETCONV_BAD_INPUT, "A profile needs one run or more.");
    if (!session->profiling_queue)
        session->profiling_queue = session->device.cl.CreateCommandQueue(session->context, session->device.handle,
                                                                         CL_QUEUE_PROFILING_ENABLE, &code);
    nc_check_code(session, code, "timing the plan");
    EACH_LAYER(session->plan) layer->times = NULL;
    session->observer = time_layer;
    session->is_safe = 0;
    session->ignores_flags = 1;
    session->profiled_runs = runs;
    for (session->profiled_run = 0; session->profiled_run < runs; session->profiled_run++) {
        nc_attempt(session, inputs, input_count, session->seed, session->runs + 1);
        nc_end_run(session);
    }
    *layer_count = 0;
    EACH_LAYER(session->plan) *layer_count += layer->times != NULL;
    netconv_layer *next = NEW(session, netconv_layer, *layer_count);
    *layers = next;
    EACH_LAYER(session->plan)
        if (layer->times) *next++ = timed_layer(session, s, layer, runs);
    session->status = NETCONV_OK;
    return nc_recover(session); /* which also ends the observing */
}
