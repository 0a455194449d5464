{% set instruction, _, form = dot.partition(":") %}
{% set bits, are_bytes = 32 * lanes, instruction in ("bytes", "dot_4x8", "dp4a", "vpdpbusd") %}
// dot_words adds to each lane the products of its four bytes, the input's unsigned, or of its two shorts. It is exact.
typedef int word;
typedef ivec words;
{% if instruction == "pmaddwd" or form == "intrinsic" %}
typedef {{ "char" if are_bytes else "short" }} parts __attribute__((ext_vector_type(LANES * {{ 4 if are_bytes else 2 }})));
{% else %}
typedef words parts;
{% endif %}
{% if instruction == "pmaddwd" %}
words instruction(parts, parts) __asm__("llvm.x86.{{ {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes] }}");
{% elif form.startswith("intrinsic") %}
words instruction(words, parts, parts) __asm__("llvm.x86.avx512.{{ instruction }}.{{ bits }}");
{% endif %}

INLINE words dot_words(words sum, const words input, const words weights) {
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
  { int lane; asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(lane) : "r"(input.s{{ i }}), "r"(weights.s{{ i }}), "r"(sum.s{{ i }})); sum.s{{ i }} = lane; }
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

#define MULTIPLY_ADD(sum, input, weights) sum = dot_words(sum, (words)(input), weights)
// Inputs are not centred on their ZERO. So padding holds it, and sums start from what it adds to them.
#define START(column) (totals_load(totals + (column), 1, LANES) * -ZERO)
#define PADDING as_int((uint)ZERO {{ "* 0x01010101u" if are_bytes else "% 0x10000u * 0x10001u" }})
