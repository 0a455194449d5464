// An entry is an element and its position as unsigned bits, of which the larger is the better. So the first of equals
// wins, and zero is free to mark a missing entry, whose position reads as -1.
{% if is_wide %}
typedef ulong bits;
typedef struct { ulong key, rest; } entry;
#define BEATS(a, b) ((a).key > (b).key || ((a).key == (b).key && (a).rest > (b).rest))
#define POSITION(e) (int)~(e).rest
INLINE entry join(const bits key, const uint rest) { const entry e = {key, rest}; return e; }
{% else %}
typedef uint bits;
typedef ulong entry;
#define BEATS(a, b) ((a) > (b))
#define POSITION(e) (int)~(e)
INLINE entry join(const bits key, const uint rest) { return (ulong)key << 32 | rest; }
{% endif %}
#define MISSING join(0, 0)
#define SIGN ((bits)1 << (8 * sizeof(bits) - 1))
{% if kind %}

INLINE entry entry_of(const VALUE_TYPE value, const int position) {
  {% if kind == "f" %}
  // NaN counts as the largest, as in PyTorch, and both zeros as one.
  const bits own = value == REAL(0.0) ? 0 : as_{{ "ulong" if is_wide else "uint" }}(value);
  const bits key = value != value ? ~(bits)0 : own ^ (own & SIGN ? ~(bits)0 : SIGN);
  {% else %}
  const bits key = (bits)value{{ " ^ SIGN" if kind == "i" }};
  {% endif %}
  return join(LARGEST ? key : ~key, ~position);
}
{% endif %}
