// What every kernel starts with: its constants and parameters, and how it reads and stores.
{% for name, value in fixed %}
#define {{ name }} {{ value }}
{% endfor %}

{% if on_cpu %}
// The hint stops the driver from vectorizing across work-items; the kernels do it by hand.
#define KERNEL __kernel __attribute__((vec_type_hint(float16)))
{% else %}
#define KERNEL __kernel
{% endif %}

#define PARAMETERS \
{% for name, dtype, written in parameters %}
  {% if dtype %}
  __global {{ "" if written else "const " }}{{ "half" if dtype == "float16" else value_types[dtype] }}* restrict {{ name }}, const int {{ name }}_offset{{ "" if loop.last else ", \\" }}
  {% else %}
  const int {{ name }}{{ "" if loop.last else ", \\" }}
  {% endif %}
{% endfor %}

#define APPLY_OFFSETS {% for name, dtype, _ in parameters if dtype %}{{ name }} += {{ name }}_offset; {% endfor %}


// READ(x, index) and WRITE(y, index, value) move one element of any type.
#define READ(tensor, index) tensor##_read(index)
#define WRITE(tensor, index, value) tensor##_write(index, value)
{% for name, dtype, _ in parameters if dtype %}
  {% if dtype == "float16" %}
#define {{ name }}_read(index) vload_half(0, {{ name }} + (index))
#define {{ name }}_write(index, value) vstore_half((float)(value), 0, {{ name }} + (index))
  {% else %}
#define {{ name }}_read(index) {{ name }}[index]
#define {{ name }}_write(index, value) {{ name }}[index] = (value)
  {% endif %}
{% endfor %}

#define INLINE static inline __attribute__((always_inline))

{% if lanes == 1 %}
typedef float vec;
#define load_vector(p) (*(p))
#define store_vector(value, p) (*(p) = (value))
{% else %}
typedef float{{ lanes }} vec;
#define load_vector(p) vload{{ lanes }}(0, p)
#define store_vector(value, p) vstore{{ lanes }}(value, 0, p)
{% endif %}

// Lanes past `count` are never touched in memory, and read as zero.
INLINE vec load_lanes(__global const float* p, const int stride, const int count) {
  if (stride == 0) return (vec)(*p);
  if (stride == 1 && count == LANES) return load_vector(p);
  float lane[LANES];
  store_vector((vec)(0.0f), lane);
  for (int i = 0; i < count; i++) lane[i] = p[i * stride];
  return load_vector(lane);
}

INLINE void store_lanes(const vec value, __global float* p, const int stride, const int count) {
  if (stride == 1 && count == LANES) {
    store_vector(value, p);
  } else {
    float lane[LANES];
    store_vector(value, lane);
    for (int i = 0; i < count; i++) p[i * stride] = lane[i];
  }
}

// The vector that starts at element `at` of an axis of WIDTH elements, whose last TAIL fill no vector.
#define LOAD(p, stride, at) \
  (TAIL == 0 || (at) + LANES <= WIDTH ? load_lanes((p) + (at) * (stride), stride, LANES) \
                                      : load_lanes((p) + (at) * (stride), stride, TAIL))

#define UNIT_CLAMP(v) ((v) < 0.0f ? 0.0f : (v) > 1.0f ? 1.0f : (v))
#define FLOORED(remainder, divisor) \
  (remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder)
#define FLOORED_FMOD(a, b) (fmod(a, b) == 0.0f ? copysign(a - a, b) : FLOORED(fmod(a, b), b))

INLINE long integer_power(long base, long exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  ulong power = 1;
  for (ulong square = base; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) power *= square;
  return power;
}

INLINE float round_to_half(const float value) {
  ushort bits;
  vstore_half(value, 0, (half*)&bits);
  return vload_half(0, (const half*)&bits);
}

{% if store %}
{% set rank, vectors, result_type, lines, stored = store %}
{% set indices %}{% for axis in range(rank) %}, i{{ axis }}{% endfor %}{% endset %}
{% macro at(tensor) %}0{% for axis in range(rank) %} + (i{{ axis }}) * {{ tensor }}_{{ axis }}{% endfor %}{% endmacro %}
// The fused elementwise layers, then the store.
#define STORE_LANES(count, computed{{ indices }}) { \
  const {{ result_type }} result = computed; \
  {% for type, name, code, operand in lines %}
    {% if not operand %}
  const {{ type }} {{ name }} = {{ code }}; \
    {% elif type == "vec" %}
  const vec {{ name }} = load_lanes({{ operand }} + ({{ at(operand) }} + {{ code }}), {{ operand }}_{{ rank - 1 }}, count); \
    {% else %}
  const {{ type }} {{ name }} = READ({{ operand }}, {{ at(operand) }} + {{ code }}); \
    {% endif %}
  {% endfor %}
  {% if vectors %}
  store_lanes({{ stored }}, y + ({{ at("y") }}), y_{{ rank - 1 }}, count); }

#define STORE(computed{{ indices }}) { \
  if ((i{{ rank - 1 }}) + LANES <= WIDTH) STORE_LANES(LANES, computed{{ indices }}) \
  else if (TAIL != 0 && (i{{ rank - 1 }}) < WIDTH) STORE_LANES(TAIL, computed{{ indices }}) }
  {% else %}
  WRITE(y, {{ at("y") }}, {{ stored }}); }

#define STORE(computed{{ indices }}) STORE_LANES(1, computed{{ indices }})
  {% endif %}
{% endif %}
