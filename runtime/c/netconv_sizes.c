/* Runs a size program. A result that is not finite, or that does not fit 64 bits, counts as a failed guard. */
#include "netconv_internal.h"

/* How many numbers a key stands for. A shape is followed by -1 and the order of its axes, if that is not C order. */
static int64_t length_of(Session *session, Key key) {
    if (key.kind == KEY_RANDOM) return 2;
    const Value *value = nc_named(session, key.input);
    if (key.kind == KEY_ELEMENTS)
        return (int64_t)(nc_bytes(session, value->type, &value->shape) / netconv_type_size(value->type));
    return value->shape.rank + (key.kind == KEY_SHAPE && value->order.rank ? 1 + value->order.rank : 0);
}

static Number number_of(Session *session, Key key, int position) {
    if (position >= length_of(session, key)) nc_damaged(session);
    if (key.kind == KEY_RANDOM) /* from 2 up, since a size program treats 0 and 1 apart */
        return nc_whole(
            (int64_t)((position ? session->random_key & 0xFFFFFFFF : session->random_key >> 32) % (INT_MAX - 1) + 2));
    const Value *value = nc_named(session, key.input);
    int rank = value->shape.rank;
    if (key.kind == KEY_ELEMENTS) return nc_element(session, *value, (size_t)position);
    if (key.kind == KEY_CAPACITY) return nc_whole(value->capacity.at[position]);
    return nc_whole(position < rank    ? value->shape.at[position]
                    : position == rank ? -1
                                       : value->order.at[position - rank - 1]);
}

static int compute_integer(int opcode, int64_t a, int64_t b, int64_t *result) {
    switch (opcode) {
    case ADD:
        if (b > 0 ? a > INT64_MAX - b : a < INT64_MIN - b) return 0;
        *result = a + b;
        return 1;
    case SUBTRACT:
        if (b < 0 ? a > INT64_MAX + b : a < INT64_MIN + b) return 0;
        *result = a - b;
        return 1;
    case MULTIPLY:
        *result = (int64_t)((uint64_t)a * (uint64_t)b);
        return fabs((double)a * (double)b) < 0x1p62 || (b == -1 ? a != INT64_MIN : *result / b == a);
    case FLOOR_DIVIDE:
    case MODULO: {
        if (!b || (a == INT64_MIN && b == -1)) return 0;
        int rounds_down = a % b && (a < 0) != (b < 0); /* where C has rounded up */
        *result = opcode == FLOOR_DIVIDE ? a / b - rounds_down : a % b + (rounds_down ? b : 0);
        return 1;
    }
    case MINIMUM: *result = a < b ? a : b; return 1;
    case MAXIMUM: *result = a < b ? b : a; return 1;
    case EQUAL: *result = a == b; return 1;
    case LESS: *result = a < b; return 1;
    case BIT_LENGTH:
        for (*result = 0; a; a /= 2) ++*result;
        return 1;
    default: /* POWER_OF_TWO */
        if (a < 0 || a > 62) return 0;
        *result = (int64_t)1 << a;
        return 1;
    }
}

static double compute_float(int opcode, double a, double b) {
    switch (opcode) {
    case FLOAT_ADD: return a + b;
    case FLOAT_SUBTRACT: return a - b;
    case FLOAT_MULTIPLY: return a * b;
    case FLOAT_DIVIDE: return b == 0 ? NAN : a / b;
    case FLOAT_REMAINDER: return fmod(a, b);
    case POWER: return pow(a, b);
    case SQUARE_ROOT: return sqrt(a);
    case FLOOR: return floor(a);
    case ROUND: return nearbyint(a);
    case ROUND_TO_FLOAT32: return (float)a;
    case ROUND_TO_FLOAT16: return nc_round_to_half(a);
    default: return a; /* TO_FLOAT */
    }
}

/* Fills in the specialization's `sizes` for the inputs on the stack, and returns whether all guards hold. */
int nc_evaluate_sizes(Session *session, Specialization *s) {
    Number *sizes = s->sizes, *next = s->sizes;
    EACH(Instruction, each, s->instructions) {
        int opcode = each->opcode, holds = 1;
        int64_t whole = 0;
        Number a =
            opcode == READ || opcode == GUARD_INPUT ? number_of(session, s->keys.at[each->a], each->b) : nc_whole(0);
        Number b = opcode > READ ? sizes[each->b] : a, c = sizes[each->c];
        if (opcode > READ) a = sizes[each->a];
        switch (opcode) {
        case GUARD_LENGTH: holds = length_of(session, s->keys.at[each->a]) == each->b; break;
        case GUARD_INPUT: holds = a.whole == c.whole && a.real == c.real; break;
        case GUARD_EQUAL: holds = a.whole == b.whole; break;
        case GUARD_NOT_EQUAL: holds = a.whole != b.whole; break;
        case GUARD_LESS: holds = a.whole < b.whole; break;
        case GUARD_LESS_EQUAL: holds = a.whole <= b.whole; break;
        case READ: *next++ = a; break;
        case SELECT: *next++ = a.whole ? b : c; break;
        case FLOAT_EQUAL: *next++ = nc_whole(a.real == b.real); break;
        case FLOAT_LESS: *next++ = nc_whole(a.real < b.real); break;
        case TO_INTEGER:
            holds = fabs(a.real) < 0x1p63;
            *next++ = nc_whole(a.whole);
            break;
        default:
            if (opcode < TO_FLOAT) holds = compute_integer(opcode, a.whole, b.whole, &whole);
            *next = opcode < TO_FLOAT ? nc_whole(whole) : nc_real(compute_float(opcode, a.real, b.real));
            holds = holds && isfinite(next->real);
            next++;
        }
        if (!holds) return 0;
    }
    return 1;
}

/* A size as kernels take it. */
int nc_size(Session *session, const Specialization *s, SizeRef reference) {
    int64_t size = s->sizes[reference].whole;
    if (size < INT_MIN || size > INT_MAX)
        nc_fail(session, NETCONV_BAD_INPUT, "A size does not fit 32 bits. Use a smaller input.");
    return (int)size;
}
