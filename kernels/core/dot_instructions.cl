// Integer products on packed lanes. dot_lanes adds to each lane of the sum the products of that lane's four bytes or
// two shorts, exactly. The input's bytes are unsigned. `dot` names the instruction, and the form in which it is called.
{% set instruction, _, form = dot.partition(":") %}
{% set bits = 32 * lanes %}
{% set are_bytes = instruction in ("bytes", "dot_4x8", "dp4a", "vpdpbusd") %}
{% if instruction == "dot_4x8" %}
// Intel's compiler declares this function only for versions of OpenCL C above 1.2. The runtime looks for the next line.
#define NEEDS_NEWEST_OPENCL_C
{% endif %}
typedef int operand;
typedef ivec operand_vec;
{% if instruction == "pmaddwd" or form == "intrinsic" %}
typedef {{ "char" if are_bytes else "short" }} parts __attribute__((ext_vector_type(LANES * {{ 4 if are_bytes else 2 }})));
{% else %}
typedef operand_vec parts;
{% endif %}
{% if instruction == "pmaddwd" %}
operand_vec instruction(parts, parts) __asm__("llvm.x86.{{ {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes] }}");
{% elif form.startswith("intrinsic") %}
operand_vec instruction(operand_vec, parts, parts) __asm__("llvm.x86.avx512.{{ instruction }}.{{ bits }}");
{% endif %}

INLINE operand_vec dot_lanes(operand_vec sum, const operand_vec input, const operand_vec weights) {
{% if instruction == "pmaddwd" %}
  sum += instruction(__builtin_astype(input, parts), __builtin_astype(weights, parts));
{% elif form.startswith("intrinsic") %}
  sum = instruction(sum, __builtin_astype(input, parts), __builtin_astype(weights, parts));
{% elif form == "assembly" %}
  __asm__("{{ instruction }} %2,%1,%0" : "+v"(sum) : "v"(input), "v"(weights));
{% elif form == "vex" %}
  __asm__("%{vex%} {{ instruction }} %2,%1,%0" : "+x"(sum) : "x"(input), "x"(weights));
{% elif instruction == "dp4a" %}
  {% for i in range(lanes) %}
  { int lane; __asm__("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(lane) : "r"(input.s{{ i }}), "r"(weights.s{{ i }}), "r"(sum.s{{ i }})); sum.s{{ i }} = lane; }
  {% endfor %}
{% elif instruction == "dot_4x8" %}
  {% for i in range(lanes) %}
  sum.s{{ i }} += dot_4x8packed_us_int(input.s{{ i }}, weights.s{{ i }});
  {% endfor %}
{% elif instruction == "bytes" %}
  EACH(i, 4) sum += (input >> 8 * i & 255) * (weights << (24 - 8 * i) >> 24);
{% else %}
  sum += (input << 16 >> 16) * (weights << 16 >> 16) + (input >> 16) * (weights >> 16);
{% endif %}
  return sum;
}

{% set per_lane = 4 if are_bytes else 2 %}
{% set count = lanes // per_lane %}
// Rounds quantized values, and stores them from position `at` on in a row of packed lanes.
#define store_packed(values, row, at) { \
  const {{ "uchar" if are_bytes else "short" }}{{ lanes }} narrow = convert_{{ "uchar" if are_bytes else "short" }}{{ lanes }}(as_int{{ lanes }}(values + 0x1.8p23f)); \
  {{ "vstore%d(as_int%d(narrow), 0, row + (uint)(at) / %d)" % (count, count, per_lane) if count > 1 else "(row)[(uint)(at) / 4] = as_int(narrow)" }}; }

#define MULTIPLY_ADD(sum, input, weights) sum = dot_lanes(sum, (operand_vec)(input), weights)
// The zero point is not subtracted from the inputs. So padding holds ZERO, and each sum starts at -ZERO times its weights.
#define START(column) (totals_load(totals + (column), 1, LANES) * -ZERO)
#define PADDING as_int((uint)ZERO {{ "* 0x01010101u" if are_bytes else "% 0x10000u * 0x10001u" }})
