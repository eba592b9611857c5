/* The floating types, and one value's way to and from float32. All of it is branch-free, so that a
   loop around it vectorises. reference.py says the same in NumPy. */

#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#else
#define INLINE static __forceinline
#define ALIGNED __declspec(align(64))
#define restrict __restrict
#endif

#define MAGNITUDE 0x7FFFFFFF
#define INFINITE 0x7F800000

enum { FLOAT32, FLOAT16, BFLOAT16, E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ, E8M0FNU, FORMAT_COUNT };

typedef struct {
    const char *name;
    int size, mantissa, bias;
    int32_t vanishes_to, overflows_from; /* magnitudes, as float32's bits */
    int32_t on_overflow, on_nan, payload; /* codes, and which of a NaN's bits are kept */
    int has_negative_zero, has_infinity;
} Format;

static const Format FORMATS[FORMAT_COUNT] = {
    {"float32", 4, 23, 127, 0, INFINITE, 0, 0, 0, 1, 1},
    {"float16", 2, 10, 15, 0x33000000, 0x477FF000, 0x7C00, 0x7E00, 0x3FF, 1, 1},
    {"bfloat16", 2, 7, 127, 0x00008000, 0x7F7F8000, 0x7F80, 0x7FC0, 0, 1, 1},
    {"float8_e4m3fn", 1, 3, 7, 0x3A800000, 0x43E80001, 0x7E, 0x7F, 0, 1, 0},
    {"float8_e5m2", 1, 2, 15, 0x37000000, 0x47700000, 0x7C, 0x7F, 0, 1, 1},
    {"float8_e4m3fnuz", 1, 3, 8, 0x3A000000, 0x43780000, 0x80, 0x80, 0, 0, 0},
    {"float8_e5m2fnuz", 1, 2, 16, 0x36800000, 0x47700000, 0x80, 0x80, 0, 0, 0},
    {"float8_e8m0fnu", 1, 0, 127, 0, 0x7F400000, 0xFF, 0xFF, 0, 0, 0},
};

INLINE uint32_t bits_of(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE float float_of(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE int64_t bits_of_double(double value) { int64_t bits; memcpy(&bits, &value, 8); return bits; }
INLINE double double_of(int64_t bits) { double value; memcpy(&value, &bits, 8); return value; }
INLINE int32_t magnitude_of(float value) { return (int32_t)(bits_of(value) & MAGNITUDE); }

INLINE float float_at(const char *values, Py_ssize_t index) { /* which may be unaligned */
    float value;
    memcpy(&value, values + 4 * index, 4);
    return value;
}

INLINE uint16_t half_at(const char *values, Py_ssize_t index) {
    uint16_t half;
    memcpy(&half, values + 2 * index, 2);
    return half;
}

INLINE float bfloat16_at(const char *values, Py_ssize_t index) { return float_of((uint32_t)half_at(values, index) << 16); }

INLINE void put_half(char *values, Py_ssize_t index, uint32_t code) {
    uint16_t half = (uint16_t)code;
    memcpy(values + 2 * index, &half, 2);
}

/* A compiler would move float arithmetic behind a `?:`, and then refuse to vectorise it. */
INLINE uint32_t pick(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = 0u - (uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

/* To the nearest value, and to the even one of two. */
INLINE uint32_t encode(float value, Format to) {
    int32_t magnitude = magnitude_of(value);
    int shift = 23 - to.mantissa;
    uint32_t rebased = (uint32_t)magnitude - ((uint32_t)(127 - to.bias) << 23);
    uint32_t code = (rebased + (1u << (shift - 1)) - 1 + (rebased >> shift & 1)) >> shift;
    if (to.bias != 127) { /* a sum with a large enough power of two rounds a subnormal value */
        uint32_t large = (uint32_t)(128 - to.bias + shift) << 23;
        uint32_t subnormal = bits_of(float_of(magnitude) + float_of(large)) - large;
        code = pick(magnitude < (128 - to.bias) << 23, subnormal, code);
        code = pick(magnitude >= to.overflows_from, to.on_overflow, code);
    }
    code = pick(magnitude > INFINITE, to.on_nan | (magnitude >> shift & to.payload), code);
    uint32_t sign = bits_of(value) >> 31 << (8 * to.size - 1);
    return code | (to.has_negative_zero ? sign : pick(code == 0, 0, sign));
}

/* The least bfloat16 that is no smaller than a magnitude. */
INLINE int16_t bfloat16_from(int32_t magnitude) { return (int16_t)((magnitude + 0xFFFF) >> 16); }

/* `encode` from bfloat16 to a byte, in 16 bits throughout, so that a vector holds twice as many.
   In 256ths, the code rises twice as steeply with each exponent until it is a normal value's.
   So it is the highest of a few lines. */
INLINE uint8_t encode_bfloat16(uint16_t bits, Format to) {
    int16_t magnitude = bits & 0x7FFF, limit = bfloat16_from(to.overflows_from);
    int16_t least = (int16_t)(to.vanishes_to >> 16), most = limit - 1;
    int16_t line = Py_MIN(magnitude, most);
    line = Py_MAX(line, least);
    int16_t fine = line = line - least + 128;
    for (int exponent = 1; exponent <= to.mantissa + 1; exponent++) {
        line = (int16_t)(2 * line - (128 << exponent));
        fine = Py_MAX(fine, line);
    }
    uint16_t code = (uint16_t)(fine + 127 + (fine >> 8 & 1)) >> 8, sign = bits >> 8 & 0x80;
    code = magnitude >= limit ? (uint16_t)to.on_overflow : code;
    code = magnitude > INFINITE >> 16 ? (uint16_t)to.on_nan : code;
    return (uint8_t)(code | (to.has_negative_zero || code ? sign : 0));
}

/* torch drops the sign, and takes zero as the least value. */
INLINE uint32_t encode_exponent(float value) {
    uint32_t magnitude = (uint32_t)magnitude_of(value);
    uint32_t code = (magnitude + (magnitude >= 0x800000 ? 0x400000 : 0x3FFFFF)) >> 23;
    return code < 255 ? code : 255;
}

INLINE uint32_t decode_finite(uint32_t code, Format from) {
    int top = 8 * from.size - 1;
    int32_t rest = (int32_t)(code & ((1u << top) - 1));
    uint32_t normal = ((uint32_t)rest << (23 - from.mantissa)) + ((uint32_t)(127 - from.bias) << 23);
    float least = float_of((uint32_t)(128 - from.bias - from.mantissa) << 23);
    return pick(rest < 1 << from.mantissa, bits_of((float)rest * least), normal) | code >> top << 31;
}

INLINE uint32_t decode_half(uint32_t code) {
    uint32_t special = code >> 15 << 31 | INFINITE | (code & 0x3FF) << 13;
    special |= code & 0x3FF ? 0x400000 : 0; /* a NaN comes out quiet */
    return pick((code & 0x7C00) == 0x7C00, special, decode_finite(code, FORMATS[FLOAT16]));
}

/* The NaNs are torch's. */
INLINE uint32_t decode_byte(uint32_t code, int from) {
    if (from == E5M2) return decode_half(code << 8);
    if (from == E8M0FNU) return code == 255 ? INFINITE + 1 : code ? code << 23 : 0x400000;
    uint32_t finite = decode_finite(code, FORMATS[from]);
    if (from == E4M3FN) return pick((code & 0x7F) == 0x7F, code >> 7 << 31 | 0x7FF00000, finite);
    return code == 0x80 ? INFINITE + 1 : finite;
}
