/* The part of OpenCL 1.2 that the library calls. It is declared here, so that building needs no OpenCL headers. */
#ifndef NETCONV_OPENCL_H
#define NETCONV_OPENCL_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define CL_CALL __stdcall
#else
#define CL_CALL
#endif

typedef void *Handle; /* of any object */
typedef int32_t Code; /* 0 for success */
typedef struct { uint32_t version; char name[64]; } NameVersion; /* of OpenCL 3.0 */

enum {
    CL_OUT_OF_DEVICE_MEMORY = -4, CL_OUT_OF_HOST_MEMORY = -6, CL_INVALID_BUFFER_SIZE = -61,
    CL_PLATFORM_VERSION = 0x0901, CL_PLATFORM_NAME = 0x0902,
    CL_DEVICE_TYPE = 0x1000, CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002, CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_MAX_WORK_ITEM_SIZES = 0x1005, CL_DEVICE_PREFERRED_VECTOR_WIDTH_FLOAT = 0x100A,
    CL_DEVICE_MAX_CLOCK_FREQUENCY = 0x100C, CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
    CL_DEVICE_MEM_BASE_ADDR_ALIGN = 0x1019, CL_DEVICE_SINGLE_FP_CONFIG = 0x101B, CL_DEVICE_LOCAL_MEM_TYPE = 0x1022,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023, CL_DEVICE_AVAILABLE = 0x1027, CL_DEVICE_COMPILER_AVAILABLE = 0x1028,
    CL_DEVICE_NAME = 0x102B, CL_DEVICE_VENDOR = 0x102C, CL_DRIVER_VERSION = 0x102D, CL_DEVICE_PLATFORM = 0x1031,
    CL_DEVICE_EXTENSIONS = 0x1030,
    CL_DEVICE_DOUBLE_FP_CONFIG = 0x1032, CL_DEVICE_HOST_UNIFIED_MEMORY = 0x1035,
    CL_DEVICE_HALF_FP_CONFIG = 0x1033, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV = 0x4000,
    CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT = 0x103A, CL_DEVICE_OPENCL_C_VERSION = 0x103D,
    CL_DEVICE_OPENCL_C_ALL_VERSIONS = 0x1066,
    CL_CONTEXT_DEVICES = 0x1081, CL_QUEUE_CONTEXT = 0x1090, CL_QUEUE_DEVICE = 0x1091, CL_QUEUE_PROPERTIES = 0x1093,
    CL_MEM_SIZE = 0x1102, CL_MEM_CONTEXT = 0x1106,
    CL_PROGRAM_BINARY_SIZES = 0x1165, CL_PROGRAM_BINARIES = 0x1166, CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_KERNEL_WORK_GROUP_SIZE = 0x11B0, CL_KERNEL_PREFERRED_WORK_GROUP_SIZE_MULTIPLE = 0x11B3,
    CL_PROFILING_COMMAND_START = 0x1282, CL_PROFILING_COMMAND_END = 0x1283,
    /* Bits, and other values. */
    CL_DEVICE_TYPE_CPU = 2, CL_DEVICE_TYPE_GPU = 4, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 128, CL_LOCAL = 1,
    CL_QUEUE_OUT_OF_ORDER = 1, CL_QUEUE_PROFILING_ENABLE = 2, CL_MEM_READ_WRITE = 1, CL_MEM_USE_HOST_PTR = 8
};

#define CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL ((uint64_t)1 << 31)

/* Each function's result, its name without "cl", and its parameters. An unused callback is a plain pointer here. */
#define OPENCL_FUNCTIONS(F) \
    F(Code, GetPlatformIDs, (uint32_t, Handle *, uint32_t *)) \
    F(Code, GetPlatformInfo, (Handle, uint32_t, size_t, void *, size_t *)) \
    F(Code, GetDeviceIDs, (Handle, uint64_t, uint32_t, Handle *, uint32_t *)) \
    F(Code, GetDeviceInfo, (Handle, uint32_t, size_t, void *, size_t *)) \
    F(Handle, CreateContext, (const intptr_t *, uint32_t, const Handle *, void *, void *, Code *)) \
    F(Code, GetContextInfo, (Handle, uint32_t, size_t, void *, size_t *)) \
    F(Code, RetainContext, (Handle)) \
    F(Code, ReleaseContext, (Handle)) \
    F(Handle, CreateCommandQueue, (Handle, Handle, uint64_t, Code *)) \
    F(Code, GetCommandQueueInfo, (Handle, uint32_t, size_t, void *, size_t *)) \
    F(Code, RetainCommandQueue, (Handle)) \
    F(Code, ReleaseCommandQueue, (Handle)) \
    F(Code, Finish, (Handle)) \
    F(Handle, CreateBuffer, (Handle, uint64_t, size_t, void *, Code *)) \
    F(Code, GetMemObjectInfo, (Handle, uint32_t, size_t, void *, size_t *)) \
    F(Code, RetainMemObject, (Handle)) \
    F(Code, ReleaseMemObject, (Handle)) \
    F(Handle, CreateProgramWithSource, (Handle, uint32_t, const char **, const size_t *, Code *)) \
    F(Handle, CreateProgramWithBinary, \
      (Handle, uint32_t, const Handle *, const size_t *, const unsigned char **, Code *, Code *)) \
    F(Code, BuildProgram, (Handle, uint32_t, const Handle *, const char *, void *, void *)) \
    F(Code, GetProgramInfo, (Handle, uint32_t, size_t, void *, size_t *)) \
    F(Code, GetProgramBuildInfo, (Handle, Handle, uint32_t, size_t, void *, size_t *)) \
    F(Code, ReleaseProgram, (Handle)) \
    F(Handle, CreateKernel, (Handle, const char *, Code *)) \
    F(Code, GetKernelWorkGroupInfo, (Handle, Handle, uint32_t, size_t, void *, size_t *)) \
    F(Code, SetKernelArg, (Handle, uint32_t, size_t, const void *)) \
    F(Code, ReleaseKernel, (Handle)) \
    F(Code, EnqueueNDRangeKernel, \
      (Handle, Handle, uint32_t, const size_t *, const size_t *, const size_t *, uint32_t, void *, Handle *)) \
    F(Code, EnqueueReadBuffer, (Handle, Handle, uint32_t, size_t, size_t, void *, uint32_t, void *, Handle *)) \
    F(Code, EnqueueWriteBuffer, (Handle, Handle, uint32_t, size_t, size_t, const void *, uint32_t, void *, Handle *)) \
    F(Code, EnqueueCopyBufferRect, (Handle, Handle, Handle, const size_t *, const size_t *, const size_t *, size_t, \
                                    size_t, size_t, size_t, uint32_t, void *, Handle *)) \
    F(Code, GetEventProfilingInfo, (Handle, uint32_t, size_t, void *, size_t *)) \
    F(Code, ReleaseEvent, (Handle))

#define DECLARE(Result, name, parameters) Result(CL_CALL *name) parameters;
typedef struct { OPENCL_FUNCTIONS(DECLARE) } OpenCL;
#undef DECLARE

#endif
