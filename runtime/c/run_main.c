/* netconv-run: runs, times or checks a plan, or describes a device. It uses the library through netconv.h alone. */
#include "run_files.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#ifdef _WIN32
#include <windows.h>
#endif

#define WARM_UP_RUNS 3
#define MOST_RUNS 1000000

static const char USAGE[] =
    "Usage: netconv-run M.plan [OPTIONS]\n"
    "       netconv-run --describe\n\n"
    "Runs a plan that `netconv compile` has written. Without options, it lists the inputs and outputs.\n\n"
    "  --input [NAME=]FILE.npy  An input. Repeatable.\n"
    "  --next                   Start a further run, with the inputs after it. The state carries over.\n"
    "  --output DIR             Write DIR/0.npy, DIR/1.npy and so on. A further run N writes to DIR/N/.\n"
    "  --bench N                Time N runs, and each layer. Without --input, it takes the plan's sample.\n"
    "  --times FILE             Where --bench writes the times for `netconv report`. Default: times.json, in DIR.\n"
    "  --check                  Compare each layer with the plan's fingerprints, and name the first wrong one.\n"
    "  --describe               Print the device's description, for `netconv compile --target`.\n"
    "  --device DEVICE          A number, cpu, gpu or part of a name.\n"
    "  --opencl LIBRARY         The OpenCL library to load, in the place of the system's.\n"
    "  --seed N                 The seed of random operators.\n\n"
    "Exit status: 0 done, 1 a layer is wrong, 2 bad input or options, 3 no device or a device fault.\n";

typedef struct {
    const char *plan, *output, *times;
    const char **inputs; /* as they were given, with NULL for each --next */
    int input_count, run_count, bench_runs, checks, describes;
    netconv_options options;
} Request;

static void require(netconv_status status, const netconv_error *error) {
    if (status) quit(status, "%s", error->message);
}

/* Returns the option's value if this argument is that option, as --name VALUE or --name=VALUE. */
static const char *value_of(const char *option, char ***argument) {
    const char *text = **argument;
    size_t length = strlen(option);
    if (strncmp(text, option, length) || (text[length] && text[length] != '=')) return NULL;
    const char *value = text[length] ? text + length + 1 : *++*argument;
    if (!value || !*value) quit(NETCONV_BAD_INPUT, "%s needs a value. See --help.", option);
    return value;
}

static uint64_t number_in(const char *text, const char *option, uint64_t least, uint64_t most) {
    errno = 0;
    uint64_t number = strtoull(text, NULL, 10);
    if (errno || strspn(text, "0123456789") != strlen(text) || number < least || number > most)
        quit(NETCONV_BAD_INPUT, "%s takes a whole number from %.0f to %.0f, not '%s'.", option, (double)least,
             (double)most, text);
    return number;
}

static Request parse(int count, char **arguments) {
    Request request = {.inputs = allocate((size_t)count, sizeof(char *)), .run_count = 1};
    for (char **argument = arguments + 1; *argument; argument++) {
        const char *value;
        if (!strcmp(*argument, "--help") || !strcmp(*argument, "-h"))
            exit(fputs(USAGE, stdout) < 0);
        else if (!strcmp(*argument, "--check"))
            request.checks = 1;
        else if (!strcmp(*argument, "--describe"))
            request.describes = 1;
        else if (!strcmp(*argument, "--next"))
            request.run_count += !(request.inputs[request.input_count++] = NULL);
        else if ((value = value_of("--input", &argument)))
            request.inputs[request.input_count++] = value;
        else if ((value = value_of("--output", &argument)))
            request.output = value;
        else if ((value = value_of("--times", &argument)))
            request.times = value;
        else if ((value = value_of("--device", &argument)))
            request.options.device = value;
        else if ((value = value_of("--opencl", &argument)))
            request.options.library = value;
        else if ((value = value_of("--bench", &argument)))
            request.bench_runs = (int)number_in(value, "--bench", 1, MOST_RUNS);
        else if ((value = value_of("--seed", &argument)))
            request.options.seed = number_in(value, "--seed", 0, UINT64_MAX);
        else if (**argument == '-' || request.plan)
            quit(NETCONV_BAD_INPUT, "'%s' is no option here. See --help.", *argument);
        else
            request.plan = *argument;
    }
    if (!request.plan && !request.describes) quit(NETCONV_BAD_INPUT, "Give a plan, or --describe. See --help.");
    if (request.bench_runs && request.run_count > 1)
        quit(NETCONV_BAD_INPUT, "--bench repeats one run. Leave out --next.");
    if (request.times && !request.bench_runs) quit(NETCONV_BAD_INPUT, "--times goes with --bench.");
    return request;
}

/* The folder holds native code, so only its user may write it. */
static char *cache_folder(void) {
    static const char PLACES[][2][24] = {
        {"NETCONV_CACHE_DIR", "/runner"},
        {"XDG_CACHE_HOME", "/netconv/runner"},
        {"LOCALAPPDATA", "/netconv/runner"},
        {"HOME", "/.cache/netconv/runner"},
    };
    for (size_t place = 0; place < sizeof PLACES / sizeof PLACES[0]; place++) {
        const char *root = getenv(PLACES[place][0]);
        if (!root || !*root) continue;
        char *folder = joined(root, PLACES[place][1]);
        make_folders(folder, 0700);
        return folder;
    }
    return NULL;
}

static void print_port(const char *role, const netconv_port *port) {
    printf("%s ", port->is_state ? "state" : role);
    print_plain(stdout, port->name);
    printf(" %s[%s", netconv_type_name(port->type), port->rank < 0 ? "..." : "");
    for (int axis = 0; axis < port->rank; axis++) {
        fputs(axis ? ", " : "", stdout);
        if (port->low[axis] < 0)
            putchar('?');
        else
            printf(port->low[axis] < port->high[axis] ? "%d:%d" : "%d", (int)port->low[axis], (int)port->high[axis]);
    }
    puts("]");
}

/* Splits NAME=FILE. Both may hold a "=", so the plan's own names decide. `name` is NULL for a file alone. */
static const char *file_in(netconv_session *session, const char *entry, const char **name) {
    *name = NULL;
    for (int position = 0; position < netconv_input_count(session); position++) {
        const char *own = netconv_input(session, position)->name;
        int is_longer = !*name || strlen(own) > strlen(*name);
        if (is_longer && !strncmp(entry, own, strlen(own)) && entry[strlen(own)] == '=') *name = own;
    }
    return *name ? entry + strlen(*name) + 1 : entry;
}

static netconv_tensor read_input(netconv_session *session, const char *entry) {
    const char *name, *file = file_in(session, entry, &name);
    int needed = 0;
    for (int position = 0; position < netconv_input_count(session); position++)
        needed += !netconv_input(session, position)->is_state;
    if (!name && strchr(entry, '=') && !is_same_file(entry, entry))
        quit(NETCONV_BAD_INPUT, "There is no input '%.*s'. Give the plan alone to list them.", (int)strcspn(entry, "="),
             entry);
    if (!name && needed != 1) quit(NETCONV_BAD_INPUT, "Say which input %s is, as --input NAME=%s.", entry, entry);
    netconv_tensor tensor = read_npy(file);
    tensor.name = name;
    return tensor;
}

static void protect_inputs(netconv_session *session, const Request *request, const char *path) {
    const char *name;
    int is_read = is_same_file(path, request->plan);
    for (int at = 0; at < request->input_count; at++)
        is_read |= request->inputs[at] && is_same_file(path, file_in(session, request->inputs[at], &name));
    if (is_read)
        quit(NETCONV_BAD_INPUT, "%s is read, so writing it would overwrite an input. Choose another place.", path);
}

static char *output_path(const Request *request, int run, const char *name) {
    char within[32] = "/";
    if (run) sprintf(within, "/%d/", run);
    char *folder = joined(request->output ? request->output : ".", within), *path = joined(folder, name);
    folder[strlen(folder) - 1] = 0;
    if (!make_folders(folder, 0777))
        quit(NETCONV_BAD_INPUT, "The folder %s cannot be made. Choose another for --output.", folder);
    free(folder);
    return path;
}

static void report_outputs(netconv_session *session, const Request *request, int run, const netconv_tensor *outputs) {
    for (int position = 0; position < netconv_output_count(session); position++) {
        netconv_port port = {outputs[position].name, outputs[position].type, outputs[position].rank, {0}, {0}, 0};
        char name[32];
        memcpy(port.low, outputs[position].shape, sizeof port.low);
        print_port("output", &port);
        if (!request->output) continue;
        sprintf(name, "%d.npy", position);
        char *path = output_path(request, run, name);
        protect_inputs(session, request, path);
        write_npy(path, &outputs[position]);
        free(path);
    }
    if (*netconv_notice(session)) {
        fputs("Notice: ", stderr);
        print_plain(stderr, netconv_notice(session));
        fputc('\n', stderr);
    }
}

static double milliseconds(void) {
#ifdef _WIN32
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    return 1e3 * (double)count.QuadPart / (double)frequency.QuadPart;
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + (double)now.tv_nsec / 1e6;
#endif
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Each run is a first one, since a state would grow. */
static double median_run(netconv_session *session, int runs, const netconv_tensor *inputs, int count,
                         netconv_tensor *outputs) {
    netconv_error error;
    double *times = allocate((size_t)runs, sizeof *times);
    for (int run = -WARM_UP_RUNS; run < runs; run++) {
        netconv_reset(session);
        double started = milliseconds();
        require(netconv_run(session, inputs, count, outputs, &error), &error);
        if (run >= 0) times[run] = milliseconds() - started;
    }
    netconv_reset(session);
    qsort(times, (size_t)runs, sizeof *times, ascending);
    double median = (times[(runs - 1) / 2] + times[runs / 2]) / 2;
    free(times);
    return median;
}

static void write_layer(FILE *file, const netconv_layer *layer) {
    const char *keys[] = {"name", "type", "status", "reason", "kernel"};
    const char *texts[] = {layer->name, layer->type, layer->status, layer->reason, layer->kernel};
    fprintf(file, "\n    {\"device_ms\": %.6f", layer->device_ms);
    for (int field = 0; field < 5; field++) {
        fprintf(file, ", \"%s\": ", keys[field]);
        print_json_text(file, texts[field]);
    }
    fputs(", \"sources\": [", file);
    for (int source = 0; source < layer->source_count; source++) {
        fputs(source ? ", " : "", file);
        print_json_text(file, layer->sources[source]);
    }
    fputs("]}", file);
}

static void bench(netconv_session *session, const Request *request, const netconv_tensor *inputs, int count,
                  netconv_tensor *outputs) {
    static const char START[] = "{\n  \"format\": \"netconv times\",\n";
    char *path = request->times ? joined(request->times, "") : output_path(request, 0, "times.json"),
         old[sizeof START] = "";
    FILE *file = request->times ? NULL : fopen(path, "rb");
    if (file && fread(old, 1, sizeof old - 1, file) && strcmp(old, START))
        quit(NETCONV_BAD_INPUT, "%s exists, and netconv-run did not write it. Name another file with --times.", path);
    if (file) fclose(file);
    protect_inputs(session, request, path);
    netconv_error error;
    const netconv_layer *layers;
    int layer_count;
    double median = median_run(session, request->bench_runs, inputs, count, outputs);
    require(netconv_profile(session, inputs, count, request->bench_runs, &layers, &layer_count, &error), &error);
    file = create_file(path);
    fprintf(file, "%s  \"version\": 1,\n  \"runs\": %d,\n  \"median_ms\": %.6f,\n  \"plan\": ", START,
            request->bench_runs, median);
    print_json_text(file, request->plan);
    fputs(",\n  \"device\": ", file);
    print_json_text(file, netconv_device_name(session));
    fputs(",\n  \"shapes\": {", file);
    for (int at = 0; at < count; at++) {
        fputs(at ? ", " : "", file);
        print_json_text(file, inputs[at].name ? inputs[at].name : "input");
        fputs(": [", file);
        for (int axis = 0; axis < inputs[at].rank; axis++)
            fprintf(file, axis ? ", %d" : "%d", (int)inputs[at].shape[axis]);
        fputs("]", file);
    }
    fputs("},\n  \"layers\": [", file);
    printf("%10s  %-28s layer\n", "device ms", "kernel");
    for (int at = 0; at < layer_count; at++) {
        fputs(at ? "," : "", file);
        write_layer(file, &layers[at]);
        if (!*layers[at].kernel) continue;
        printf("%10.3f  %-28s ", layers[at].device_ms, layers[at].kernel);
        print_plain(stdout, layers[at].name);
        putchar('\n');
    }
    fputs("\n  ]\n}\n", file);
    close_file(file, path);
    printf("A run takes %.3f ms on %s, as the median of %d. Wrote ", median, netconv_device_name(session),
           request->bench_runs);
    print_plain(stdout, path);
    puts(", which `netconv report` shows.");
    free(path);
}

static void run_all(netconv_session *session, const Request *request) {
    netconv_error error;
    netconv_tensor *inputs = allocate((size_t)(request->input_count + netconv_input_count(session)), sizeof *inputs);
    netconv_tensor *outputs = allocate((size_t)netconv_output_count(session), sizeof *outputs);
    int takes_sample = request->bench_runs && !request->input_count;
    for (int run = 0, at = 0; run < request->run_count; run++, at++) {
        int count = takes_sample ? netconv_input_count(session) : 0;
        if (takes_sample) require(netconv_sample(session, inputs, &error), &error);
        for (; at < request->input_count && request->inputs[at]; at++)
            inputs[count++] = read_input(session, request->inputs[at]);
        if (request->bench_runs) bench(session, request, inputs, count, outputs);
        require(netconv_run(session, inputs, count, outputs, &error), &error);
        report_outputs(session, request, run, outputs);
        while (!takes_sample && count) free((void *)inputs[--count].data);
    }
    free(inputs);
    free(outputs);
}

int main(int count, char **arguments) {
    Request request = parse(count, arguments);
    netconv_session *session = NULL;
    netconv_error error;
    char *cache = NULL;
    netconv_prepare_process();
    if (request.describes) {
        char description[8192];
        require(netconv_describe(&request.options, description, sizeof description, &error), &error);
        fputs(description, stdout);
    } else {
        request.options.cache_folder = cache = cache_folder();
        request.options.skips_warm_up = 1; /* nobody waits for a later run here */
        require(netconv_open(request.plan, &request.options, &session, &error), &error);
    }
    if (session && request.checks) {
        int compared;
        require(netconv_check(session, &compared, &error), &error);
        printf("PASS: %d results of layers agree with their fingerprints on %s.\n", compared,
               netconv_device_name(session));
    }
    if (session && (request.input_count || request.output || request.bench_runs)) {
        run_all(session, &request);
    } else if (session && !request.checks) {
        for (int at = 0; at < netconv_input_count(session); at++) print_port("input", netconv_input(session, at));
        for (int at = 0; at < netconv_output_count(session); at++) print_port("output", netconv_output(session, at));
    }
    netconv_close(session);
    free(cache);
    free(request.inputs);
    return fflush(stdout) ? NETCONV_BAD_INPUT : 0;
}
