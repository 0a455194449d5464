/* Makes the kernels: from the plan's binaries, from the cache folder, or else from their sources. */
#include "netconv_internal.h"

#include <time.h>

#define DIGEST_BYTES 8 /* at the start of a cached binary, since drivers may crash on a damaged one */
/* A source with this line is built with the device's newest version of OpenCL C. */
#define NEEDS_NEWEST "#define NEEDS_NEWEST_OPENCL_C"

void nc_blame_kernel(Session *session, netconv_status status, const Specialization *s, const Launch *launch,
                     const char *problem) {
    const Task *task = &s->tasks.at[launch->task];
    EACH(Launch, merged, s->merged)
        if (merged == launch)
            nc_fail(session, status, "The merged launch from layer '%s' on %s. Compile with --no-merge-launches.",
                    TEXT_OF(session, s->layers.at[task->layer].name), problem);
    nc_fail(session, status, "Layer '%s': %s %s. %s", TEXT_OF(session, s->layers.at[task->layer].name),
            TEXT_OF(session, task->kernel), problem, TEXT_OF(session, task->remedy));
}

/* No option is for fast math, which assumes that NaN and infinity never occur. */
static Code build(Session *session, Name source, Handle program) {
    const Device *device = &session->device;
    int language = strstr(TEXT_OF(session, source), NEEDS_NEWEST) ? device->newest_language : BASE_LANGUAGE;
    char options[100];
    snprintf(options, sizeof options, "-cl-std=CL%d.%d -cl-mad-enable -w%s", language / 1000, language % 1000,
             device->offers_exact_division ? " -cl-fp32-correctly-rounded-divide-sqrt" : "");
    return device->cl.BuildProgram(program, 1, &device->handle, options, NULL, NULL);
}

static Handle from_binary(Session *session, Name source, const unsigned char *binary, size_t size) {
    const Device *device = &session->device;
    Handle program =
        device->cl.CreateProgramWithBinary(session->context, 1, &device->handle, &size, &binary, NULL, NULL);
    if (!program || !build(session, source, program)) return program;
    device->cl.ReleaseProgram(program);
    return NULL;
}

static Handle from_plan(Session *session, Name source) {
    const Plan *plan = &session->plan;
    if (!nc_is_plans_own(session, &session->device)) return NULL;
    EACH(NamedConstant, each, plan->binaries) {
        const Constant *binary = &plan->constants.at[each->constant];
        if (each->name == source) return from_binary(session, source, binary->bytes, binary->size);
    }
    return NULL;
}

static void append_hexadecimal(char *text, size_t capacity, uint64_t number) {
    nc_append(text, capacity, "%08lx%08lx", (unsigned long)(number >> 32), (unsigned long)(number & 0xFFFFFFFF));
}

static void cache_path(Session *session, Name source, char *path, size_t capacity) {
    Text text = session->plan.texts.at[source];
    uint64_t device = nc_digest(session->device.identity, strlen(session->device.identity), 0);
    snprintf(path, capacity, "%s/", session->cache_folder);
    append_hexadecimal(path, capacity, nc_digest(text.chars, (size_t)text.length, device));
    append_hexadecimal(path, capacity, nc_digest(text.chars, (size_t)text.length, ~device));
}

static Handle from_cache(Session *session, Name source, const char *path) {
    FILE *file = fopen(path, "rb");
    long size = file && !fseek(file, 0, SEEK_END) ? ftell(file) : 0;
    unsigned char *stored = size > DIGEST_BYTES && !fseek(file, 0, SEEK_SET) ? malloc((size_t)size) : NULL;
    Handle program = NULL;
    if (stored && fread(stored, (size_t)size, 1, file)
        && nc_digest(stored + DIGEST_BYTES, (size_t)size - DIGEST_BYTES, 0) == nc_little_endian(stored, DIGEST_BYTES))
        program = from_binary(session, source, stored + DIGEST_BYTES, (size_t)size - DIGEST_BYTES);
    free(stored);
    if (file) fclose(file);
    return program;
}

/* The cache only saves time, so a full or read-only one is no error. */
static void store(Session *session, Handle program, const char *path) {
    const OpenCL *cl = &session->device.cl;
    char temporary[4200];
    size_t size = 0;
    if (cl->GetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL) || !size) return;
    unsigned char *binary = nc_scratch(session, size);
    if (cl->GetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL)) return;
    uint64_t digest = nc_digest(binary, size, 0);
    snprintf(temporary, sizeof temporary, "%s.", path);
    append_hexadecimal(temporary, sizeof temporary, nc_mix((uintptr_t)session, (uint64_t)clock()));
    FILE *file = fopen(temporary, "wb");
    if (!file) return;
    int is_whole = fwrite(&digest, DIGEST_BYTES, 1, file) && fwrite(binary, size, 1, file);
    if (fclose(file) || !is_whole || rename(temporary, path)) remove(temporary);
}

static NO_RETURN void blame_build(Session *session, const Specialization *s, const Launch *launch, Handle program,
                                  Code code) {
    const Device *device = &session->device;
    char problem[400] = "failed to build: ";
    size_t size = 0;
    device->cl.GetProgramBuildInfo(program, device->handle, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = calloc(size + 1, 1);
    if (log) device->cl.GetProgramBuildInfo(program, device->handle, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    const char *line = log ? strstr(log, "error") : NULL;
    if (line)
        nc_append(problem, sizeof problem, "%.*s", (int)strcspn(line, "\r\n"), line);
    else
        nc_append(problem, sizeof problem, "the driver gives the error %d", (int)code);
    free(log);
    device->cl.ReleaseProgram(program);
    nc_blame_kernel(session, NETCONV_DEVICE_FAULT, s, launch, problem);
}

static void make_kernel(Session *session, const Specialization *s, Launch *launch) {
    const OpenCL *cl = &session->device.cl;
    Handle *program = &session->programs[launch->source];
    char path[4096] = "", problem[100];
    Code code = 0;
    if (!*program) *program = from_plan(session, launch->source);
    if (!*program && session->cache_folder) {
        cache_path(session, launch->source, path, sizeof path);
        *program = from_cache(session, launch->source, path);
    }
    int must_build = !*program;
    if (must_build) {
        const char *source = TEXT_OF(session, launch->source);
        Handle made = cl->CreateProgramWithSource(session->context, 1, &source, NULL, &code);
        nc_check_code(session, code, "building a program");
        if ((code = build(session, launch->source, made))) blame_build(session, s, launch, made, code);
        *program = made;
    }
    launch->kernel = cl->CreateKernel(*program, TEXT_OF(session, launch->function), &code);
    snprintf(problem, sizeof problem, "could not be made: the driver gives the error %d", (int)code);
    if (code) nc_blame_kernel(session, NETCONV_DEVICE_FAULT, s, launch, problem);
    if (must_build && *path) store(session, *program, path); /* some drivers compile only once a kernel is made */
}

static void check_group_size(Session *session, const Specialization *s, const Launch *launch) {
    char problem[100];
    size_t most = 1;
    double items = 1;
    EACH(int, extent, launch->local_size) items *= *extent;
    if (items == 1) return;
    session->device.cl.GetKernelWorkGroupInfo(launch->kernel, session->device.handle, CL_KERNEL_WORK_GROUP_SIZE,
                                              sizeof most, &most, NULL);
    snprintf(problem, sizeof problem, "takes at most %.0f work-items in a group here, and needs %.0f", (double)most,
             items);
    if (items > (double)most) nc_blame_kernel(session, NETCONV_DEVICE_FAULT, s, launch, problem);
}

void nc_make_kernels(Session *session, const Specialization *s, Launches *launches) {
    if (launches->are_ready) return;
    EACH(Launch, launch, *launches) {
        if (!launch->kernel) make_kernel(session, s, launch);
        check_group_size(session, s, launch);
    }
    launches->are_ready = 1;
}
