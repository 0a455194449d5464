/* Loads OpenCL, chooses a device that can run the plan, and describes it. */
#include "netconv_internal.h"

#include <ctype.h>

#define MOST_DEVICES 32
#define CPU_GROUP_MULTIPLE 32 /* a CPU's own means nothing to either family of kernels */
#define ALL_DEVICE_TYPES 0xFFFFFFFF
#define WAY_OUT "Compile it with --target, and what `netconv-run --describe` prints here."

#if defined(_WIN32)
#define PATH_SEPARATOR ";"
#define SYSTEM_LIBRARIES "OpenCL.dll"
#elif defined(__APPLE__)
#define PATH_SEPARATOR ":"
#define SYSTEM_LIBRARIES "/System/Library/Frameworks/OpenCL.framework/OpenCL"
#else
#define PATH_SEPARATOR ":"
#if UINTPTR_MAX > 0xFFFFFFFF
#define LIB "lib64"
#else
#define LIB "lib"
#endif
/* After the usual two come Android's, where the maker's driver has no loader in front of it. */
#define SYSTEM_LIBRARIES                                                                                      \
    "libOpenCL.so.1:libOpenCL.so:libGLES_mali.so:libmali.so:/vendor/" LIB "/libOpenCL.so:/system/vendor/" LIB \
    "/libOpenCL.so:/system/" LIB "/libOpenCL.so:/vendor/" LIB "/egl/libGLES_mali.so:/system/vendor/" LIB      \
    "/egl/libGLES_mali.so:/vendor/" LIB "/libPVROCL.so"
#endif

/* Mesa 22.3's llvmpipe ends a work-item's loops after 65,535 iterations in all. This is the first known not to. */
#define LEAST_LLVMPIPE VERSION_OF(25, 0)

typedef struct {
    int count;
    Device *at;
    char refusal[700]; /* of the best device that was left out */
    double refused_merit;
} Devices;

void nc_check_code(Session *session, Code code, const char *doing) {
    if (code == CL_OUT_OF_DEVICE_MEMORY || code == CL_OUT_OF_HOST_MEMORY || code == CL_INVALID_BUFFER_SIZE)
        session->is_out_of_memory = 1;
    if (code && session->is_out_of_memory)
        nc_fail(session, NETCONV_DEVICE_FAULT, "The device ran out of memory while %s. Use a smaller batch or input.",
                doing);
    if (code)
        nc_fail(session, NETCONV_DEVICE_FAULT, "The OpenCL driver failed while %s, with the error %d.", doing,
                (int)code);
}

/* An answer of any width. It is 0 if the driver has none. */
uint64_t nc_device_number(const Device *device, uint32_t what) {
    uint64_t number = 0;
    device->cl.GetDeviceInfo(device->handle, what, sizeof number, &number, NULL);
    return number;
}

static char *stripped(char *text) {
    char *end = text + strlen(text);
    while (end > text && isspace((unsigned char)end[-1])) *--end = 0;
    return text + strspn(text, " \t");
}

/* The first version number in a text. */
static int version_in(const char *text, int otherwise) {
    int major = 0, minor = 0;
    return sscanf(text + strcspn(text, "0123456789"), "%4d.%3d", &major, &minor) == 2 ? VERSION_OF(major, minor)
                                                                                      : otherwise;
}

static int stated_language(const Device *device) {
    char text[200] = "";
    if (device->cl.GetDeviceInfo(device->handle, CL_DEVICE_OPENCL_C_VERSION, sizeof text - 1, text, NULL))
        return VERSION_OF(1, 0); /* the query came with OpenCL 1.1 */
    return version_in(text, BASE_LANGUAGE);
}

/* An OpenCL 3.0 device states only the version whose features it has in full. Older drivers have no such list. */
static int newest_language(const Device *device) {
    NameVersion listed[16] = {{0, ""}};
    int newest = stated_language(device);
    if (device->cl.GetDeviceInfo(device->handle, CL_DEVICE_OPENCL_C_ALL_VERSIONS, sizeof listed, listed, NULL))
        return newest;
    for (size_t at = 0; at < sizeof listed / sizeof listed[0]; at++) {
        int version = (int)VERSION_OF(listed[at].version >> 22, listed[at].version >> 12 & 1023);
        if (version > newest) newest = version;
    }
    return newest;
}

static int is_llvmpipe(const Device *device) { return !strncmp(device->name, "llvmpipe", strlen("llvmpipe")); }

static void note_refusal(Device *device, const char *platform, const char *driver) {
    int language = stated_language(device);
    const char *remedy = strcmp(platform, "Clover")
                             ? "Install a newer driver."
                             : "Turn on Mesa's newer driver, Rusticl: set RUSTICL_ENABLE to the name of the device's "
                               "Mesa driver, such as radeonsi for a Radeon, which takes Mesa 23.1 or later.";
    if (language < BASE_LANGUAGE)
        nc_append(device->refusal, sizeof device->refusal, "%s has only OpenCL C %d.%d, and netconv needs 1.2. %s",
                  device->name, language / 1000, language % 1000, remedy);
    else if (is_llvmpipe(device) && version_in(driver, 0) < LEAST_LLVMPIPE)
        nc_append(device->refusal, sizeof device->refusal,
                  "%s can end long loops early, which gives wrong results. Use Mesa 25.0 or later, or PoCL.",
                  device->name);
}

/* Fills in the rest of a device from its handle. The texts are those that netconv's Python makes. */
static void examine(Device *device) {
    const OpenCL *cl = &device->cl;
    char name[200] = "", vendor[200] = "", driver[200] = "", platform_name[200] = "", version[400] = "";
    Handle platform = NULL;
    cl->GetDeviceInfo(device->handle, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
    cl->GetDeviceInfo(device->handle, CL_DEVICE_NAME, sizeof name - 1, name, NULL);
    cl->GetDeviceInfo(device->handle, CL_DEVICE_VENDOR, sizeof vendor - 1, vendor, NULL);
    cl->GetDeviceInfo(device->handle, CL_DRIVER_VERSION, sizeof driver - 1, driver, NULL);
    cl->GetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof platform_name - 1, platform_name, NULL);
    cl->GetPlatformInfo(platform, CL_PLATFORM_VERSION, sizeof version - 1, version, NULL);
    uint64_t type = nc_device_number(device, CL_DEVICE_TYPE);
    uint64_t native = nc_device_number(device, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT);
    uint64_t preferred = nc_device_number(device, CL_DEVICE_PREFERRED_VECTOR_WIDTH_FLOAT);
    device->calls_itself_cpu = !!(type & CL_DEVICE_TYPE_CPU);
    device->is_cpu = device->calls_itself_cpu && !(type & CL_DEVICE_TYPE_GPU); /* a simulator claims to be both */
    device->vector_width = (int)(native > preferred ? native : preferred);
    device->offers_exact_division =
        !!(nc_device_number(device, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT);
    device->newest_language = newest_language(device);
    nc_append(device->vendor, sizeof device->vendor, "%s", vendor);
    nc_append(device->name, sizeof device->name, "%s (%s)", stripped(name), stripped(platform_name));
    nc_append(device->label, sizeof device->label, "%s %s", device->name, version);
    nc_append(device->identity, sizeof device->identity, "%s\n%s\n%s\n", version, stripped(name), driver);
    if (device->is_cpu) {
        nc_append_vector_features(device->identity, sizeof device->identity);
        int lanes = device->vector_width >= 16 ? 16 : device->vector_width >= 8 ? 8 : 4;
        nc_append(device->kind, sizeof device->kind, "a CPU with vectors of %d floats", lanes);
    } else {
        const char *division = device->calls_itself_cpu || device->offers_exact_division ? "exact" : "approximate";
        nc_append(device->kind, sizeof device->kind, "a GPU of %s with %s division", stripped(vendor), division);
    }
    note_refusal(device, stripped(platform_name), driver);
    /* A GPU comes before a CPU, one with its own memory first, a maker's driver before PoCL, and llvmpipe last. */
    int is_gpu = !device->calls_itself_cpu && (type & CL_DEVICE_TYPE_GPU);
    int is_discrete = is_gpu && !nc_device_number(device, CL_DEVICE_HOST_UNIFIED_MEMORY);
    int rank =
        8 * is_gpu + 4 * is_discrete + 2 * !is_llvmpipe(device) + !strstr(platform_name, "Portable Computing Language");
    uint64_t power =
        nc_device_number(device, CL_DEVICE_MAX_COMPUTE_UNITS) * nc_device_number(device, CL_DEVICE_MAX_CLOCK_FREQUENCY);
    /* Of two drivers for one device that are both left out, the error tells of the newer. */
    device->merit = (2 * rank + (stated_language(device) >= BASE_LANGUAGE)) * 1e12 + (double)power;
}

static int load_functions(const char *name, OpenCL *cl) {
    void *library = nc_open_library(name);
#define FIND(Result, function, parameters) &&nc_find_function(library, "cl" #function, &cl->function)
    return library OPENCL_FUNCTIONS(FIND);
}

/* Loads the next library that works from a list of paths, and moves on in the list. */
static int load_next(const char **list, OpenCL *cl) {
    while (*list && **list) {
        char name[4096] = "";
        size_t length = strcspn(*list, PATH_SEPARATOR);
        nc_append(name, sizeof name, "%.*s", (int)length, *list);
        *list += length + ((*list)[length] != 0);
        if (length && load_functions(name, cl)) return 1;
    }
    return 0;
}

/* Adds the library's usable devices, so that the list stays sorted by merit. */
static void add_devices(Devices *devices, const OpenCL *cl) {
    Handle platforms[MOST_DEVICES], handles[MOST_DEVICES];
    uint32_t platform_count = 0;
    if (cl->GetPlatformIDs(MOST_DEVICES, platforms, &platform_count)) return;
    for (uint32_t platform = 0; platform < platform_count && platform < MOST_DEVICES; platform++) {
        uint32_t count = 0;
        if (cl->GetDeviceIDs(platforms[platform], ALL_DEVICE_TYPES, MOST_DEVICES, handles, &count)) continue;
        for (uint32_t number = 0; number < count && number < MOST_DEVICES && devices->count < MOST_DEVICES; number++) {
            Device device = {.cl = *cl, .handle = handles[number]};
            int is_new = nc_device_number(&device, CL_DEVICE_AVAILABLE)
                         && nc_device_number(&device, CL_DEVICE_COMPILER_AVAILABLE);
            EACH(Device, known, *devices) is_new &= known->handle != device.handle;
            if (!is_new) continue;
            examine(&device);
            if (*device.refusal) {
                if (device.merit >= devices->refused_merit) {
                    devices->refused_merit = device.merit;
                    strcpy(devices->refusal, device.refusal);
                }
                continue;
            }
            int at = devices->count++;
            for (; at && devices->at[at - 1].merit < device.merit; at--) devices->at[at] = devices->at[at - 1];
            devices->at[at] = device;
        }
    }
}

int nc_is_plans_own(const Session *session, const Device *device) {
    return session->plan.texts.count && !strcmp(device->identity, TEXT_OF(session, session->plan.identity));
}

static Devices list_devices(Session *session, const netconv_options *options) {
    Devices devices = {.at = nc_scratch(session, MOST_DEVICES * sizeof(Device))};
    const char *system = SYSTEM_LIBRARIES, *further = getenv("OCL_ICD_FILENAMES");
    OpenCL cl;
    if (options->library) {
        if (load_functions(options->library, &cl)) add_devices(&devices, &cl);
        return devices;
    }
    if (!getenv("OCL_ICD_VENDORS")) { /* whoever sets that has chosen the drivers */
        /* A driver from pip is listed nowhere, so the plan names it. Loading no other saves time and memory. */
        const char *own = session->plan.texts.count ? TEXT_OF(session, session->plan.library) : "";
        if (*own && load_functions(own, &cl)) add_devices(&devices, &cl);
        if (devices.count && !options->device && nc_is_plans_own(session, devices.at)) return devices;
        while (load_next(&further, &cl)) add_devices(&devices, &cl); /* older loaders ignore the variable */
    }
    if (load_next(&system, &cl)) add_devices(&devices, &cl);
    return devices;
}

static int contains(const char *text, const char *part) {
    for (size_t matched = 0; part[matched]; matched++) {
        if (!text[matched]) return 0;
        if (tolower((unsigned char)text[matched]) != tolower((unsigned char)part[matched]))
            return contains(text + 1, part);
    }
    return 1;
}

static int is_wanted(const Device *device, int number, const char *wanted) {
    if (*wanted && strspn(wanted, "0123456789") == strlen(wanted)) return strtol(wanted, NULL, 10) == number;
    if (strlen(wanted) == 3 && (contains(wanted, "cpu") || contains(wanted, "gpu")))
        return contains(wanted, "cpu") == device->calls_itself_cpu;
    return contains(device->label, wanted);
}

/* Without a wish, that is the very device that the plan was compiled on, or else the best of its kind. */
static Device choose_device(Session *session, const netconv_options *options) {
    Devices devices = list_devices(session, options);
    char listed[700] = "";
    if (!devices.count && *devices.refusal)
        nc_fail(session, NETCONV_DEVICE_FAULT, "No usable OpenCL device was found. %s", devices.refusal);
    if (!devices.count)
        nc_fail(session, NETCONV_DEVICE_FAULT,
                "No OpenCL device was found%s%s. Install the maker's driver, or PoCL for a CPU. Mesa lists a GPU only "
                "if RUSTICL_ENABLE names its driver, such as radeonsi or iris.",
                options->library ? " in " : "", options->library ? options->library : "");
    if (!options->device) {
        EACH(Device, device, devices)
            if (nc_is_plans_own(session, device)) return *device;
        EACH(Device, device, devices)
            if (session->plan.texts.count && !strcmp(device->kind, TEXT_OF(session, session->plan.device_kind)))
                return *device;
        return devices.at[0];
    }
    for (int number = 0; number < devices.count; number++) {
        if (is_wanted(&devices.at[number], number, options->device)) return devices.at[number];
        nc_append(listed, sizeof listed, "%s%d: %s", number ? "; " : "", number, devices.at[number].name);
    }
    nc_fail(session, NETCONV_BAD_INPUT, "No device matches '%s'. The devices are %s.%s%s", options->device, listed,
            *devices.refusal ? " " : "", devices.refusal);
}

static void adopt_callers_device(Session *session, const netconv_options *options) {
    OpenCL *cl = &session->device.cl;
    Handle context = options->context, devices[MOST_DEVICES] = {NULL};
    const char *system = SYSTEM_LIBRARIES;
    if (options->library ? !load_functions(options->library, cl) : !load_next(&system, cl))
        nc_fail(session, NETCONV_DEVICE_FAULT, "The OpenCL library was not found. Name it in the options.");
    if (options->queue) {
        uint64_t properties = 0;
        nc_check_code(session,
                      cl->GetCommandQueueInfo(options->queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL),
                      "opening your queue");
        cl->GetCommandQueueInfo(options->queue, CL_QUEUE_DEVICE, sizeof devices[0], devices, NULL);
        cl->GetCommandQueueInfo(options->queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
        if (properties & CL_QUEUE_OUT_OF_ORDER)
            nc_fail(session, NETCONV_BAD_INPUT, "The queue must run its commands in order.");
        cl->RetainCommandQueue(session->queue = options->queue);
    } else {
        nc_check_code(session, cl->GetContextInfo(context, CL_CONTEXT_DEVICES, sizeof devices, devices, NULL),
                      "opening your context");
    }
    cl->RetainContext(session->context = context);
    session->device.handle = devices[0];
    examine(&session->device);
    if (*session->device.refusal) nc_fail(session, NETCONV_DEVICE_FAULT, "%s", session->device.refusal);
}

static void check_fit(Session *session) {
    const Plan *plan = &session->plan;
    const Device *device = &session->device;
    if (strcmp(device->kind, TEXT_OF(session, plan->device_kind)))
        nc_fail(session, NETCONV_BAD_INPUT, "%s: the plan was compiled for %s, and %s is %s. " WAY_OUT, session->label,
                TEXT_OF(session, plan->device_kind), device->name, device->kind);
    if (plan->needs_identity && !nc_is_plans_own(session, device))
        nc_fail(session, NETCONV_BAD_INPUT,
                "%s: the plan's integer kernels were written for the driver and the "
                "processor of %s, and %s has others. " WAY_OUT,
                session->label, TEXT_OF(session, plan->device_name), device->name);
}

/* Whether the device computes in the host's own memory. A driver may keep a copy, so this tries it. */
static int shares_memory(Session *session) {
    const OpenCL *cl = &session->device.cl;
    const unsigned char mark = 1;
    if (!session->device.is_cpu || !session->host_alignment || 4096 % session->host_alignment) return 0;
    unsigned char *memory = nc_allocate(session, 2, 4096);
    memory += -(uintptr_t)memory % 4096;
    Handle buffer = cl->CreateBuffer(session->context, CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR, 4096, memory, NULL);
    if (!buffer) return 0;
    cl->EnqueueWriteBuffer(session->queue, buffer, 1, 1, 1, &mark, 0, NULL, NULL);
    cl->Finish(session->queue);
    int is_shared = memory[1] == mark;
    cl->ReleaseMemObject(buffer);
    return is_shared;
}

static Handle new_synchronous_queue(Session *session) {
    const Device *device = &session->device;
    size_t size = 0;
    device->cl.GetDeviceInfo(device->handle, CL_DEVICE_EXTENSIONS, 0, NULL, &size);
    char *extensions = memset(nc_scratch(session, size + 1), 0, size + 1);
    device->cl.GetDeviceInfo(device->handle, CL_DEVICE_EXTENSIONS, size, extensions, NULL);
    if (!strstr(extensions, "cl_intel_exec_by_local_thread")) return NULL;
    return device->cl.CreateCommandQueue(session->context, device->handle, CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL,
                                         NULL);
}

void nc_open_device(Session *session, const netconv_options *options) {
    Device *device = &session->device;
    Code code = 0;
    if (options->queue || options->context)
        adopt_callers_device(session, options);
    else
        *device = choose_device(session, options);
    if (session->plan.texts.count) check_fit(session);
    if (!session->context) session->context = device->cl.CreateContext(NULL, 1, &device->handle, NULL, NULL, &code);
    if (!session->queue && !code)
        session->queue = device->cl.CreateCommandQueue(session->context, device->handle, 0, &code);
    nc_check_code(session, code, "opening the device");
    uint64_t largest = nc_device_number(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    session->largest_buffer = largest < INT_MAX ? (size_t)largest : INT_MAX; /* offsets are 32-bit */
    session->host_alignment = (size_t)nc_device_number(device, CL_DEVICE_MEM_BASE_ADDR_ALIGN) / 8;
    session->shares_memory = shares_memory(session);
    session->cores = (int)nc_device_number(device, CL_DEVICE_MAX_COMPUTE_UNITS);
    if (session->shares_memory && !options->queue) session->synchronous_queue = new_synchronous_queue(session);
}

/* OpenCL 1.2 reports this of kernels only. */
static size_t work_group_multiple(Session *session) {
    const Device *device = &session->device;
    const char *source = "__kernel void probe(__global float* y) { y[get_global_id(0)] = 0.0f; }";
    size_t multiple = CPU_GROUP_MULTIPLE;
    Code code = 0;
    if (device->calls_itself_cpu) return multiple;
    Handle program = device->cl.CreateProgramWithSource(session->context, 1, &source, NULL, &code);
    if (!code) code = device->cl.BuildProgram(program, 1, &device->handle, "-cl-std=CL1.2", NULL, NULL);
    Handle kernel = code ? NULL : device->cl.CreateKernel(program, "probe", &code);
    if (kernel) {
        code = device->cl.GetKernelWorkGroupInfo(kernel, device->handle, CL_KERNEL_PREFERRED_WORK_GROUP_SIZE_MULTIPLE,
                                                 sizeof multiple, &multiple, NULL);
        device->cl.ReleaseKernel(kernel);
    }
    if (program) device->cl.ReleaseProgram(program);
    nc_check_code(session, code, "building a program of one line");
    return multiple;
}

static void append_text(char *json, size_t capacity, const char *key, const char *text) {
    nc_append(json, capacity, ",\n  \"%s\": \"", key);
    for (; *text; text++)
        nc_append(json, capacity, (unsigned char)*text < 32 || strchr("\"\\", *text) ? "\\u%04x" : "%c", *text);
    nc_append(json, capacity, "\"");
}

void nc_describe(Session *session, char *json, size_t capacity) {
    const Device *device = &session->device;
    size_t items[16] = {0};
    device->cl.GetDeviceInfo(device->handle, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof items, items, NULL);
    const struct {
        const char *key;
        uint64_t value;
        int is_truth;
    } numbers[] = {
        {"is_cpu", (uint64_t)device->is_cpu, 1},
        {"compute_units", nc_device_number(device, CL_DEVICE_MAX_COMPUTE_UNITS), 0},
        {"vector_width", (uint64_t)device->vector_width, 0},
        {"work_group_multiple", work_group_multiple(session), 0},
        {"max_work_group_size", nc_device_number(device, CL_DEVICE_MAX_WORK_GROUP_SIZE), 0},
        {"local_bytes", nc_device_number(device, CL_DEVICE_LOCAL_MEM_SIZE), 0},
        {"local_memory_is_dedicated", nc_device_number(device, CL_DEVICE_LOCAL_MEM_TYPE) == CL_LOCAL, 1},
        {"largest_buffer", nc_device_number(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE), 0},
        {"divides_exactly", device->calls_itself_cpu || device->offers_exact_division, 1},
        {"has_half_arithmetic", nc_device_number(device, CL_DEVICE_HALF_FP_CONFIG) != 0, 1},
        {"has_tensor_cores", nc_device_number(device, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV) >= 8, 1},
        {"has_float64", nc_device_number(device, CL_DEVICE_DOUBLE_FP_CONFIG) != 0, 1},
    };
    snprintf(json, capacity, "{\n  \"format\": \"netconv device\",\n  \"version\": 1");
    append_text(json, capacity, "name", device->name);
    append_text(json, capacity, "identity", device->identity);
    append_text(json, capacity, "vendor", device->vendor);
    for (size_t at = 0; at < sizeof numbers / sizeof numbers[0]; at++) {
        nc_append(json, capacity, ",\n  \"%s\": ", numbers[at].key);
        if (numbers[at].is_truth)
            nc_append(json, capacity, numbers[at].value ? "true" : "false");
        else
            nc_append(json, capacity, "%.0f", (double)numbers[at].value);
    }
    nc_append(json, capacity, ",\n  \"max_work_item_sizes\": [%.0f, %.0f, %.0f]\n}\n", (double)items[0],
              (double)items[1], (double)items[2]);
    if (strlen(json) + 1 >= capacity)
        nc_fail(session, NETCONV_BAD_INPUT, "The description needs more room. Give it 8 KiB.");
}
