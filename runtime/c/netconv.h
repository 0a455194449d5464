/* Runs a plan that `netconv compile` has written, on an OpenCL device.
 *
 * Like a shared library, a plan holds code. Open only those that you trust.
 *
 * The library has no global state, prints nothing and never ends the process. A session takes one call at a time, and
 * different sessions can run in different threads. */
#ifndef NETCONV_H
#define NETCONV_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NETCONV_MAX_RANK 16
#define NETCONV_NO_AXIS (-1)

/* These are also the exit statuses of netconv-run. */
typedef enum {
    NETCONV_OK = 0,
    NETCONV_MISMATCH = 1,    /* netconv_check has found a wrong layer */
    NETCONV_BAD_INPUT = 2,   /* the plan's file, an option or a tensor is at fault */
    NETCONV_DEVICE_FAULT = 3 /* there is no device, its driver has failed, or memory has run out */
} netconv_status;

/* A call that fails writes its message here. Any call also takes NULL in the place of one. */
typedef struct {
    char message[1024];
} netconv_error;

typedef enum {
    NETCONV_FLOAT32, NETCONV_FLOAT16, NETCONV_BFLOAT16, NETCONV_FLOAT64, NETCONV_BOOL,
    NETCONV_INT8, NETCONV_INT16, NETCONV_INT32, NETCONV_INT64,
    NETCONV_UINT8, NETCONV_UINT16, NETCONV_UINT32, NETCONV_UINT64
} netconv_type;

/* Zero stands for the default of each field. */
typedef struct {
    const char *device;       /* a number, "cpu", "gpu" or part of a name. Default: one that fits the plan. */
    const char *library;      /* the OpenCL library to load. Default: the system's. */
    const char *cache_folder; /* an existing folder for the programs that had to be built. Default: none. */
    void *context;            /* your own cl_context, whose first device is then used */
    void *queue;              /* or your own cl_command_queue, which must run its commands in order */
    uint64_t seed;            /* of random operators */
    int skips_warm_up;        /* opens sooner, but a run at a new size may then have to load its kernels */
} netconv_options;

/* An input or an output of the plan. */
typedef struct {
    const char *name;
    netconv_type type;
    int rank;                       /* -1 for an output of which it is not known */
    int64_t low[NETCONV_MAX_RANK];  /* the range of each axis. Both are -1 where an output's size varies. */
    int64_t high[NETCONV_MAX_RANK];
    int is_state;                   /* an input that keeps its value from run to run, and so may be left out */
} netconv_port;

/* The elements lie in C order, either on the host or at the start of a cl_mem of the session's context. */
typedef struct {
    const char *name; /* NULL stands for the input with the same position, among those that are no states */
    netconv_type type;
    int rank;
    int64_t shape[NETCONV_MAX_RANK];
    const void *data;
    void *buffer; /* a cl_mem, or NULL. Booleans in it must be 0 or 1. */
} netconv_tensor;

/* One layer's time, under the name that it has in the model. */
typedef struct {
    const char *name, *type, *status, *reason;
    const char *kernel; /* empty if it launches none */
    const char **sources; /* the source layers whose work it does */
    int source_count;
    double device_ms;
} netconv_layer;

typedef struct netconv_session netconv_session;

/* Sets two environment variables that make PoCL start and run faster, unless they are set already. The library never
 * does that by itself, since it is not safe among threads. Call it at the start of main. */
void netconv_prepare_process(void);

/* Maps the file, which must not be changed in place while the session is open. `options` may be NULL. */
netconv_status netconv_open(const char *path, const netconv_options *options, netconv_session **session,
                            netconv_error *error);

/* The bytes must outlive the session. A CPU computes on them where they lie, if their address is a multiple of 128. */
netconv_status netconv_open_memory(const void *bytes, size_t size, const netconv_options *options,
                                   netconv_session **session, netconv_error *error);

void netconv_close(netconv_session *session);

/* Checks a plan's digest and tables, without a device. */
netconv_status netconv_verify(const void *bytes, size_t size, netconv_error *error);

/* The inputs include the states. The outputs do not. A position out of range gives NULL. */
int netconv_input_count(const netconv_session *session);
int netconv_output_count(const netconv_session *session);
const netconv_port *netconv_input(const netconv_session *session, int position);
const netconv_port *netconv_output(const netconv_session *session, int position);
const char *netconv_device_name(const netconv_session *session);

/* Runs the plan and waits for it. A state that is among the inputs is set, and any other carries over from the last
 * run. A run that fails leaves the state as it was.
 *
 * `outputs` has netconv_output_count entries, which you start as zeros. The run fills them in. If an entry has a
 * `buffer`, the elements are copied there. Otherwise its `data` points to the session's memory, which is valid until
 * the next run has returned. So it may be an input of that run. One buffer may serve an input and an output. */
netconv_status netconv_run(netconv_session *session, const netconv_tensor *inputs, int input_count,
                           netconv_tensor *outputs, netconv_error *error);

/* Says why the last run had to be repeated on slower kernels, or may be inexact. It is empty if neither holds. */
const char *netconv_notice(const netconv_session *session);

/* Fills in `state` as a run does an output. Its `data` is valid until this is called again. */
netconv_status netconv_read_state(netconv_session *session, const char *name, netconv_tensor *state,
                                  netconv_error *error);

/* Makes row indices[i] of each state its row i, as beam search does. Rows may be repeated and left out. `axes` has
 * netconv_input_count entries: a state's is the axis that holds its batch, or NETCONV_NO_AXIS to leave it as it is.
 * Those of the other inputs are ignored. A call that fails leaves the state as it was. */
netconv_status netconv_reorder_state(netconv_session *session, const int *indices, int count, const int *axes,
                                     netconv_error *error);

/* Forgets the state, and restarts the random numbers. */
void netconv_reset(netconv_session *session);

/* Builds every kernel, runs the plan's samples, and compares each layer with its fingerprint. The message names the
 * first that is wrong or refused, and the flag that avoids its kernel. `compared` gets the number of layers. */
netconv_status netconv_check(netconv_session *session, int *compared, netconv_error *error);

/* Fills in the plan's typical sample, for which `inputs` has netconv_input_count entries. The session owns the data. */
netconv_status netconv_sample(netconv_session *session, netconv_tensor *inputs, netconv_error *error);

/* Gives each layer's median time over so many runs, which do not advance the state. Each call's list is kept until the
 * session is closed. */
netconv_status netconv_profile(netconv_session *session, const netconv_tensor *inputs, int input_count, int runs,
                               const netconv_layer **layers, int *layer_count, netconv_error *error);

/* Writes the JSON that `netconv compile --target` takes, for the device that the options choose. */
netconv_status netconv_describe(const netconv_options *options, char *text, size_t capacity, netconv_error *error);

/* NumPy's name of a type, and the bytes of one element. */
const char *netconv_type_name(netconv_type type);
size_t netconv_type_size(netconv_type type);

#ifdef __cplusplus
}
#endif
#endif
