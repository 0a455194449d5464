// Every kernel starts with this: its compute type, constants and parameters, and how it reads and stores.

// Arithmetic is done in `real`, and REAL(0.5) is a literal of that type. Kernels that never take float64 write float.
{% if uses_float64 %}
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real;
#define REAL(literal) literal
{% else %}
typedef float real;
#define REAL(literal) literal##f
{% endif %}

{% for name, value in defines %}
#define {{ name }} {{ value }}
{% endfor %}

{% if on_cpu %}
// The hint stops the driver from vectorizing across work-items; the kernels do it by hand.
#define KERNEL __kernel __attribute__((vec_type_hint(float16)))
{% else %}
#define KERNEL __kernel
{% endif %}

#define PARAMETERS \
{% for name, dtype, written, _, _ in parameters %}
  {% if dtype %}
  __global {{ "" if written else "const " }}{{ name }}_type* restrict {{ name }}, const int {{ name }}_offset{{ "" if loop.last else ", \\" }}
  {% else %}
  const int {{ name }}{{ "" if loop.last else ", \\" }}
  {% endif %}
{% endfor %}

#define APPLY_OFFSETS {% for each in parameters if each.dtype %}{{ each.name }} += {{ each.name }}_offset{{ " / %d" % each.per_lane if each.per_lane > 1 }}; {% endfor %}


// Each tensor has its own accessors, since each has its own type. READ(x, index) and WRITE(y, index, value)
// move one element. x_load(pointer, stride, count) and y_store(value, ...) move the first lanes of a vector.
#define READ(tensor, index) tensor##_read(index)
#define WRITE(tensor, index, value) tensor##_write(index, value)
{% for name, dtype, _, access, _ in parameters if dtype %}
  {% if dtype == "float16" %}
#define {{ name }}_type half
#define {{ name }}_read(index) vload_half(0, {{ name }} + (index))
#define {{ name }}_write(index, value) vstore_half((real)(value), 0, {{ name }} + (index))
  {% else %}
#define {{ name }}_type {{ element_types[dtype] }}
#define {{ name }}_read(index) {{ name }}[index]
#define {{ name }}_write(index, value) {{ name }}[index] = (value)
  {% endif %}
  {% if access %}
#define {{ name }}_load load_{{ access.name }}
#define {{ name }}_store store_{{ access.name }}
  {% endif %}
{% endfor %}

#define INLINE static inline __attribute__((always_inline))
{% if not on_cpu %}
#ifdef cl_intel_subgroups
// Intel's GPU compiler of 2022 forgets a kernel's unroll pragmas when it meets a call to a function that it has not
// read yet. Clang emits static functions after their callers, and others where they stand.
#undef INLINE
#define INLINE __attribute__((always_inline))
#endif
{% endif %}
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)
// For a loop that appends to a list. Intel's CPU compiler writes past the end if it vectorizes one.
#define APPENDING _Pragma("clang loop vectorize(disable)")

{% if lanes == 1 %}
typedef real vec;
#define load_vector(p) (*(p))
#define store_vector(value, p) (*(p) = (value))
{% else %}
typedef float{{ lanes }} vec;
typedef int{{ lanes }} ivec;
#define convert_vec convert_float{{ lanes }}
#define convert_ivec convert_int{{ lanes }}
#define load_vector(p) vload{{ lanes }}(0, p)
#define store_vector(value, p) vstore{{ lanes }}(value, 0, p)
#define LANE_NUMBERS (int{{ lanes }})({{ range(lanes) | join(", ") }})
{% endif %}

// Each 32-bit lane of a product's operands holds one float, or several packed integers.
{% if dot %}
{% include "dot_instructions.cl" %}
{% else %}
  {% if half %}
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half operand;
typedef half{{ lanes }} operand_vec;
  {% else %}
typedef float operand;
typedef vec operand_vec;
  {% endif %}
#define MULTIPLY_ADD(sum, input, weights) sum += (input) * (weights)
#define START(column) 0.0f
#define PADDING 0.0f
{% endif %}

{% for access in parameters | map(attribute="access") | select | unique %}
  {% set type = access.element_type %}
  {% set n = "" if lanes == 1 else lanes %}
  {% set is_aligned = access.is_aligned %}
  {% set is_half = access.dtype == "float16" %}
  {% set is_narrow = access.dtype not in ("float32", "float16", "int32") %}
  {% set vector, scalar = ("ivec", "int") if access.dtype == "int32" else ("vec", "real") %}
  {% macro get(index) %}{{ "vload_half(0, p + %s)" % index if is_half else "(%s)p[%s]" % (scalar, index) }}{% endmacro %}
  {% macro put(value, index) %}{{ "vstore_half(%s, 0, p + %s)" % (value, index) if is_half else "p[%s] = %s" % (index, "as_int(%s)" % value if is_narrow else value) }}{% endmacro %}
  {% set piece = "int" if access.dtype == "int32" else "float" %}
  {% set pieces = (1, 2, 4, 8)[: lanes.bit_length() - 1] if on_cpu else () %}
  {% macro get_piece(size) %}
    {% set at = "(count & %d)" % (lanes - 2 * size) %}
{{ get(at) if size == 1 else "vload_half%d(0, p + %s)" % (size, at) if is_half else "convert_%s%d(vload%d(0, p + %s))" % (piece, size, size, at) }}
  {%- endmacro %}
  {% macro put_piece(value, size) %}
    {% set at = "(count & %d)" % (lanes - 2 * size) %}
    {% set stored = "convert_%s%d(as_int%d(%s))" % (type, size, size, value) if is_narrow else value %}
{{ put(value, at) if size == 1 else "vstore%s%d(%s, 0, p + %s)" % ("_half" if is_half else "", size, stored, at) }}
  {%- endmacro %}
// Lanes past `count` are never touched in memory, and read as zero. A CPU moves the last vector of a row in pieces,
// one for each bit of the count.
INLINE {{ vector }} load_{{ access.name }}(__global const {{ type }}* p, const int stride, const int count) {
  if (stride == 0) return ({{ vector }})({{ get(0) }});
  {% if is_half %}
  if (stride == 1 && count == LANES) return vload{{ "a" if is_aligned else "" }}_half{{ n }}(0, p);
  {% elif is_narrow %}
  if (stride == 1 && count == LANES) return convert_vec(convert_ivec(load_vector(p)));
  {% else %}
  if (stride == 1 && count == LANES) return {{ "*(__global const vec*)p" if is_aligned else "load_vector(p)" }};
  {% endif %}
  {% if pieces %}
  if (stride == 1) {
    const {{ piece }} last1 = 0;
    {% for size in pieces %}
      {% set whole, half = "%s%d" % (piece, 2 * size), "%s%s" % (piece, size if size > 1 else "") %}
    const {{ whole }} last{{ 2 * size }} = count & {{ size }} ? ({{ whole }})({{ get_piece(size) }}, last{{ size }}) : ({{ whole }})(last{{ size }}, ({{ half }})(0));
    {% endfor %}
    return last{{ lanes }};
  }
  {% endif %}
  {% if on_cpu %}
  {{ scalar }} lane[LANES];
  store_vector(({{ vector }})(0), lane);
  for (int i = 0; i < count; i++) lane[i] = {{ get("i * stride") }};
  return load_vector(lane);
  {% else %}{# An array with a computed index would leave a GPU's registers. #}
  return ({{ vector }})({% for i in range(lanes) %}count > {{ i }} ? {{ get("%d * stride" % i) }} : 0{{ "" if loop.last else ", " }}{% endfor %});
  {% endif %}
}

INLINE void store_{{ access.name }}({{ vector }} value, __global {{ type }}* p, const int stride, const int count) {
  {% if is_narrow %}
  value += 0x1.8p23f;  // rounds it, and leaves the integer in its lowest bits
  {% endif %}
  if (stride == 1 && count == LANES) {
  {% if is_half %}
    vstore{{ "a" if is_aligned else "" }}_half{{ n }}(value, 0, p);
  {% elif is_narrow %}
    store_vector(convert_{{ type }}{{ n }}(as_int{{ n }}(value)), p);
  {% else %}
    {{ "*(__global vec*)p = value" if is_aligned else "store_vector(value, p)" }};
  {% endif %}
  {% if pieces %}
  } else if (stride == 1) {
    const {{ vector }} last{{ lanes }} = value;
    {% for size in pieces | reverse %}
    if (count & {{ size }}) {{ put_piece("last%d.lo" % (2 * size), size) }};
      {% if size > 1 %}
    const {{ piece }}{{ size }} last{{ size }} = count & {{ size }} ? last{{ 2 * size }}.hi : last{{ 2 * size }}.lo;
      {% endif %}
    {% endfor %}
  {% endif %}
  } else {
  {% if on_cpu %}
    {{ scalar }} lane[LANES];
    store_vector(value, lane);
    for (int i = 0; i < count; i++) {{ put("lane[i]", "i * stride") }};
  {% else %}
    {% for i in range(lanes) %}
    if (count > {{ i }}) {{ put("value.s%d" % i if lanes > 1 else "value", "%d * stride" % i) }};
    {% endfor %}
  {% endif %}
  }
}

{% endfor %}
// LOAD and STORE_AT move the vector at element `at` of an axis of WIDTH elements. The last vector has TAIL lanes.
#define LOAD_OF(tensor, p, stride, at, width, tail) \
  (tail == 0 || (at) + LANES <= width ? tensor##_load((p) + (at) * (stride), stride, LANES) \
                                      : tensor##_load((p) + (at) * (stride), stride, tail))
#define LOAD(tensor, p, stride, at) LOAD_OF(tensor, p, stride, at, WIDTH, TAIL)
#define STORE_AT(tensor, value, p, at) \
  (TAIL == 0 || (at) + LANES <= WIDTH ? tensor##_store(value, (p) + (at), 1, LANES) : tensor##_store(value, (p) + (at), 1, TAIL))
// Runs the statement with `lane_count` as the number of lanes that the vector at `at` has, unless it has none.
#define WITH_LANE_COUNT(width, tail, at, statement) { \
  if (tail == 0 ? (at) < width : (at) + LANES <= width) { const int lane_count = LANES; statement } \
  else if (tail != 0 && (at) < width) { const int lane_count = tail; statement } }

{% if store and store.is_watched %}
// Records in `range` whether a finite value rounds to a half's infinity. For a sample of the stores, it also
// records whether any value is large enough to keep its digits, and whether any is too small.
#define WATCH(ANY, value, index) { \
  if (ANY(fabs(value) >= 65520.0f && fabs(value) < INFINITY)) atomic_or(range, OVERFLOWED); \
  if ((uint)(index) * 2654435761u >> 1 <= SAMPLED) \
    atomic_or(range, ANY(fabs(value) >= 0x1p-14f) ? KEPT : ANY(fabs(value) > 0.0f) ? LOST : 0); }
{% endif %}

{% include "functions.cl" %}

{% macro indices(epilogue) %}{% for axis in range(epilogue.rank) %}, i{{ axis }}{% endfor %}{% endmacro %}
{% macro at(tensor, epilogue) %}0{% for axis in range(epilogue.rank) %} + (i{{ axis }}) * {{ tensor }}_{{ axis }}{% endfor %}{% endmacro %}
{% macro compute(epilogue) -%}
  const {{ epilogue.result_type }} result = {{ "convert_%s(computed)" % epilogue.result_type if integers and epilogue.vectors else "computed" }}; \
  {% for type, name, code, operand, is_vector in epilogue.lines %}
    {% if not operand %}
  const {{ type }} {{ name }} = {{ code }}; \
    {% elif is_vector %}
  const vec {{ name }} = {{ operand }}_load({{ operand }} + ({{ at(operand, epilogue) }} + {{ code }}), {{ operand }}_{{ epilogue.rank - 1 }}, count); \
    {% else %}
  const {{ type }} {{ name }} = READ({{ operand }}, {{ at(operand, epilogue) }} + {{ code }}); \
    {% endif %}
  {% endfor %}
{% endmacro %}
{% macro whole_or_tail(name, epilogue, prefix) -%}
#define {{ name }}(computed{{ indices(epilogue) }}) \
  WITH_LANE_COUNT({{ prefix }}WIDTH, {{ prefix }}TAIL, i{{ epilogue.rank - 1 }}, {{ name }}_LANES(lane_count, computed{{ indices(epilogue) }}))
{% endmacro %}
{% if store %}
// STORE applies the fused elementwise layers to a result, and stores it.
#define STORE_LANES(count, computed{{ indices(store) }}) { \
  {{ compute(store) }}{% if store.vectors %}
    {% if store.is_watched %}
  const vec watched = LANE_NUMBERS < count ? {{ store.value }} : (vec)(0.0f); \
  WATCH(any, watched, {{ at("y", store) }}) \
    {% endif %}
  y_store({{ store.value }}, y + ({{ at("y", store) }}), y_{{ store.rank - 1 }}, count); }
{{ whole_or_tail("STORE", store, "") }}
  {% else %}
    {% if store.is_watched %}
  WATCH((bool), (real)({{ store.value }}), {{ at("y", store) }}) \
    {% endif %}
  WRITE(y, {{ at("y", store) }}, {{ store.value }}); }
#define STORE(computed{{ indices(store) }}) STORE_LANES(1, computed{{ indices(store) }})
  {% endif %}
{% endif %}
{% for name, epilogue in inner %}
// FINISH_{{ name }} applies the elementwise layers between two of this kernel's parts to a variable, in place.
#define FINISH_{{ name }}_LANES(count, computed{{ indices(epilogue) }}) { \
  {{ compute(epilogue) }}  computed = {{ epilogue.value }}; }
  {% if epilogue.vectors %}
{{ whole_or_tail("FINISH_" ~ name, epilogue, name ~ "_") }}
  {% else %}
#define FINISH_{{ name }}(computed{{ indices(epilogue) }}) FINISH_{{ name }}_LANES(1, computed{{ indices(epilogue) }})
  {% endif %}
{% endfor %}
