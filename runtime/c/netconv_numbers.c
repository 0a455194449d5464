/* The types of elements, and single elements as numbers. */
#include "netconv_internal.h"

static const struct {
    char name[9], size;
} TYPES[] = {
    {"float32", 4}, {"float16", 2}, {"bfloat16", 2}, {"float64", 8}, {"bool", 1},   {"int8", 1},   {"int16", 2},
    {"int32", 4},   {"int64", 8},   {"uint8", 1},    {"uint16", 2},  {"uint32", 4}, {"uint64", 8},
};

const char *netconv_type_name(netconv_type type) { return (unsigned)type <= NETCONV_UINT64 ? TYPES[type].name : "?"; }

size_t netconv_type_size(netconv_type type) { return (unsigned)type <= NETCONV_UINT64 ? (size_t)TYPES[type].size : 0; }

Number nc_whole(int64_t whole) { return (Number){whole, (double)whole}; }

Number nc_real(double real) { return (Number){fabs(real) < 0x1p63 ? (int64_t)real : 0, real}; }

/* The power of two that the last digit of a half stands for, near this number. */
static int last_digit_of_half(double real) {
    int exponent = 0;
    frexp(real, &exponent);
    return exponent < -13 || real == 0 ? -24 : exponent - 11;
}

double nc_round_to_half(double real) {
    if (!(fabs(real) < 65520)) return real * INFINITY;
    return ldexp(nearbyint(ldexp(real, -last_digit_of_half(real))), last_digit_of_half(real));
}

static uint64_t bits_of_half(double real) {
    double size = fabs(nc_round_to_half(real));
    uint64_t sign = signbit(real) ? 0x8000 : 0;
    if (!isfinite(size)) return sign | (isnan(size) ? 0x7E00 : 0x7C00);
    int digit = last_digit_of_half(size);
    return sign
           | (((uint64_t)(digit + 24) << 10) + (uint64_t)ldexp(size, -digit)); /* the leading 1 adds to the exponent */
}

static double half_of_bits(uint64_t bits) {
    int exponent = (int)(bits >> 10 & 31), digits = (int)(bits & 1023);
    double size = exponent ? ldexp(digits + 1024, exponent - 25) : ldexp(digits, -24);
    if (exponent == 31) size = digits ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
}

Number nc_load_number(netconv_type type, const unsigned char *element) {
    int size = TYPES[type].size;
    union {
        uint64_t bits;
        int64_t whole;
        float single;
        double real;
    } read = {nc_little_endian(element, size)};
    switch (type) {
    case NETCONV_FLOAT16: return nc_real(half_of_bits(read.bits));
    case NETCONV_BFLOAT16: read.bits <<= 16; return nc_real(read.single);
    case NETCONV_FLOAT32: return nc_real(read.single);
    case NETCONV_FLOAT64: return nc_real(read.real);
    case NETCONV_INT8:
    case NETCONV_INT16:
    case NETCONV_INT32: return nc_whole(read.whole - (int64_t)(read.bits >> (8 * size - 1) << 8 * size));
    case NETCONV_UINT64: return (Number){read.whole < 0 ? INT64_MAX : read.whole, (double)read.bits};
    default: return nc_whole(read.whole);
    }
}

void nc_store_number(netconv_type type, Number number, unsigned char *element) {
    union {
        uint64_t bits;
        int64_t whole;
        float single;
        double real;
    } written = {0};
    switch (type) {
    case NETCONV_FLOAT16: written.bits = bits_of_half(number.real); break;
    case NETCONV_FLOAT32: written.single = (float)number.real; break;
    case NETCONV_FLOAT64: written.real = number.real; break;
    case NETCONV_BOOL: written.bits = number.real != 0; break;
    case NETCONV_BFLOAT16: /* to the nearest, and a tie to even */
        written.single = (float)number.real;
        written.bits = (written.bits + 0x7FFF + (written.bits >> 16 & 1)) >> 16;
        break;
    default: written.whole = number.whole;
    }
    memcpy(element, &written, (size_t)TYPES[type].size);
}
