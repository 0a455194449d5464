// FETCH and FETCH_NEAR prefetch into the outer and the first cache. They do nothing where the compiler has no such hint.
{% if cpu_compiler %}
// OpenCL's own prefetch does nothing on CPU drivers.
#if defined(__has_builtin)
#if __has_builtin(__builtin_prefetch)
#define FETCH(p) __builtin_prefetch(p, 0, 2)
#define FETCH_NEAR(p) __builtin_prefetch(p, 0, 3)
#endif
#endif
{% endif %}
#ifndef FETCH
#define FETCH(p)
#define FETCH_NEAR(p)
#endif
