// FETCH and FETCH_NEAR prefetch into the outer and the first cache. They do nothing where the compiler has no such hint.
{% if cpu_compiler %}
// OpenCL's own prefetch does nothing on CPU drivers. Clang has its builtin for every target, but a driver that goes
// through SPIR-V, as Mesa's does, ends the process on it. So it takes a native target, or Intel's runtime.
#if defined(__x86_64__) || defined(__i386__) || defined(__aarch64__) || defined(__arm__) || defined(__INTEL_LLVM_COMPILER)
#if defined(__has_builtin)
#if __has_builtin(__builtin_prefetch)
#define FETCH(p) __builtin_prefetch(p, 0, 2)
#define FETCH_NEAR(p) __builtin_prefetch(p, 0, 3)
#endif
#endif
#endif
{% endif %}
#ifndef FETCH
#define FETCH(p)
#define FETCH_NEAR(p)
#endif
