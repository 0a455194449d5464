/* What the library's files share. Each of them includes this first.
 *
 * A failure jumps back to the public function that was called. So that nothing leaks, whatever is allocated belongs
 * to the session from its first moment. */
#ifndef NETCONV_INTERNAL_H
#define NETCONV_INTERNAL_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#ifndef _CRT_SECURE_NO_WARNINGS
#define _CRT_SECURE_NO_WARNINGS
#endif

#include <limits.h>
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "netconv_opencl.h"
#include "netconv_plan.h"

#ifdef __GNUC__
#define NO_RETURN __attribute__((noreturn))
#else
#define NO_RETURN
#endif

#define ALIGNMENT 128 /* of each buffer in an arena, and of each constant in the file */
#define PAGE 4096
#define ROUND_UP(number, multiple) (((number) + (multiple) - 1) / (multiple) * (multiple))
#define NEW(session, Type, count) ((Type *)nc_allocate(session, (size_t)(count), sizeof(Type)))
#define TEXT_OF(session, name) ((session)->plan.texts.at[name].chars)
/* Starts a public function, and returns from it once something has failed. */
#define CATCH_FAILURES(session, error) \
    (session)->error = (error); \
    (session)->is_out_of_memory = 0; \
    if (setjmp((session)->on_failure)) return nc_recover(session)

typedef netconv_session Session;

/* A buffer on the device. One that nothing refers to is spare, and the next value of its size takes it. */
typedef struct Block {
    Handle memory;
    size_t size;
    unsigned char *host; /* where the host sees the same memory, if it does */
    void *allocation;    /* behind `host`, or the copy that the caller was given */
    int references, is_listed_as_spare;
    int is_borrowed; /* a borrowed one is the caller's, for one run */
    int64_t serial, last_run;
    struct Block *next, *next_spare;
} Block;

/* A tensor. Its elements never change. It has no block if only its shape is wanted. */
typedef struct {
    netconv_type type;
    Shape shape;
    Shape capacity;   /* the shape that its memory is laid out for, which may be larger */
    Shape order;      /* of its axes in memory; of rank 0 for C order */
    Name appended_by; /* the one state that may write into that capacity */
    Block *block;
    size_t offset; /* in bytes */
} Value;

/* The values of a run lie on a stack. A name refers to the topmost entry that has it. */
typedef struct { Value value; Name name; int hidden; } Entry;

#define VERSION_OF(major, minor) (1000 * (major) + (minor))
#define BASE_LANGUAGE VERSION_OF(1, 2)

typedef struct {
    OpenCL cl;
    Handle handle;
    char name[512], label[1024], vendor[256], kind[400], identity[2048];
    char refusal[700]; /* why netconv cannot use it, or empty */
    int is_cpu, calls_itself_cpu, vector_width, offers_exact_division;
    int newest_language; /* of OpenCL C, as VERSION_OF gives it */
    double merit;
} Device;

/* For checks and profiles. It is called after each launch, and with NONE before the first of a segment. The launches
 * are then separate, unless `observes_merged` is set. With that it is called only after the last, with their count. */
typedef void Observer(Session *session, Specialization *specialization, int launch);

struct netconv_session {
    jmp_buf on_failure;
    netconv_error *error;
    netconv_status status;
    const char *label; /* what an error about the plan calls it */
    void **allocations; /* a chain, through the first word of each */
    void *scratch, *mapping;
    size_t scratch_size, mapping_size;
    Plan plan;
    netconv_port *input_ports, *output_ports;
    int output_count;

    Device device;
    Handle context, queue;
    /* It runs each command in the caller's thread. Where it exists, `queue` is idle between segments. */
    Handle synchronous_queue;
    Handle *programs; /* by the name of the source */
    char *cache_folder;
    int shares_memory, cores;
    size_t host_alignment, largest_buffer;

    Block *blocks, *spares;
    int64_t serials;
    LIST(Block *) arenas; /* all specializations share them, since they run one after another */
    LIST(Entry) stack;
    int stack_capacity, *topmost; /* by name: one more than the position of its entry */
    Value *state, *returned, state_returned; /* by input; by output; and the last that was read */
    int64_t *dimension_sizes;

    uint64_t seed, runs, random_key;
    int64_t attempts;
    int is_safe, must_repeat, is_out_of_memory, ignores_flags;
    char notice[1024];

    Observer *observer;
    int observes_merged;
    Handle profiling_queue, event;
    int profiled_run, profiled_runs;
    netconv_tensor *sample_inputs;
    const Fingerprint *next_fingerprint, *last_fingerprint;
};

/* netconv_base.c */
NO_RETURN void nc_fail(Session *session, netconv_status status, const char *format, ...);
NO_RETURN void nc_damaged(Session *session);
void nc_append(char *text, size_t capacity, const char *format, ...);
void nc_append_shape(char *text, size_t capacity, const Shape *shape);
void *nc_allocate(Session *session, size_t count, size_t size); /* zeros, which live as long as the session */
void *nc_scratch(Session *session, size_t size);                /* valid until the next call */
void nc_free_allocations(Session *session);
uint64_t nc_little_endian(const unsigned char *bytes, int count);
uint64_t nc_digest(const void *bytes, size_t size, uint64_t seed);
size_t nc_bytes(Session *session, netconv_type type, const Shape *shape);
int nc_same_shape(const Shape *a, const Shape *b);

/* netconv_numbers.c */
Number nc_whole(int64_t whole);
Number nc_real(double real);
double nc_round_to_half(double real);
Number nc_load_number(netconv_type type, const unsigned char *element);
void nc_store_number(netconv_type type, Number number, unsigned char *element);

/* netconv_load.c */
void nc_load(Session *session, const unsigned char *bytes, size_t size);

/* netconv_system.c */
void *nc_open_library(const char *name);
int nc_find_function(void *library, const char *name, void *function);
void nc_map_file(Session *session, const char *path);
void nc_unmap_file(Session *session);
void nc_forget_pages(const Constant *constant);
void nc_want_huge_pages(void *memory, size_t size);
void nc_append_vector_features(char *text, size_t capacity);

/* netconv_device.c */
void nc_open_device(Session *session, const netconv_options *options);
void nc_check_code(Session *session, Code code, const char *doing);
int nc_is_plans_own(const Session *session, const Device *device);
uint64_t nc_device_number(const Device *device, uint32_t what);
void nc_describe(Session *session, char *text, size_t capacity);

/* netconv_programs.c */
void nc_make_kernels(Session *session, const Specialization *specialization, Launches *launches);
NO_RETURN void nc_blame_kernel(Session *session, netconv_status status, const Specialization *specialization,
                               const Launch *launch, const char *problem);

/* netconv_memory.c */
Block *nc_new_block(Session *session, size_t size);
Block *nc_borrow_memory(Session *session, const void *data, size_t size, size_t *offset);
Block *nc_borrow_buffer(Session *session, Handle buffer);
Block *nc_constant_block(Session *session, Constant *constant);
void nc_release(Session *session, Block *block);
void nc_free_spare_blocks(Session *session, int64_t unused_since);
void nc_write(Session *session, Block *block, size_t offset, const void *data, size_t size);
void nc_read(Session *session, Block *block, size_t offset, void *data, size_t size);
void nc_copy_rows(Session *session, const Value *target, size_t target_pitch, const Value *source, size_t source_pitch,
                  size_t width, size_t rows);

/* netconv_values.c */
void nc_assign(Session *session, Value *holder, Value value);
Value nc_push(Session *session, Value value);
Value nc_push_new(Session *session, netconv_type type, Shape shape, const void *data);
Value nc_push_copy(Session *session, Value value, Shape capacity);
Value nc_without_gaps(Session *session, Value value);
void nc_name(Session *session, int position, Name name);
Value *nc_named(Session *session, Name name);
void nc_keep_top(Session *session, int base, int kept);
Number nc_element(Session *session, Value value, size_t position);

/* netconv_sizes.c, netconv_layout.c, netconv_segments.c and netconv_control.c */
int nc_evaluate_sizes(Session *session, Specialization *specialization);
int nc_size(Session *session, const Specialization *specialization, SizeRef reference);
void nc_place_buffers(Session *session, Specialization *specialization);
void nc_forget_layouts(Session *session);
Launches *nc_usual_launches(const Session *session, Specialization *specialization);
void nc_run_segment(Session *session, const Segment *segment);
void nc_run_steps(Session *session, const Steps *steps, int argument_count);
uint64_t nc_mix(uint64_t mixed, uint64_t number);

/* netconv_inputs.c, netconv_session.c and netconv_diagnosis.c */
void nc_push_inputs(Session *session, const netconv_tensor *inputs, int count);
void nc_attempt(Session *session, const netconv_tensor *inputs, int count, uint64_t seed, uint64_t run);
void nc_end_run(Session *session);
netconv_status nc_recover(Session *session);
void nc_run_sample(Session *session, Sample *sample);

#endif
