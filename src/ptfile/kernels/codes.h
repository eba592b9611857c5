/* How quantizers lay out their codes, and the steps that code_loops.h inlines. */

#define MOST_PLACES 32

/* Every `period` rows of `inner` words hold a row of codes for each of `places`. */
typedef struct {
    int bits, period, word_size, count;
    int splits_bytes; /* whether each byte's codes simply follow those of the byte before */
    const uint8_t *places;
    Py_ssize_t inner;
} Packing;

/* The types that codes have beside the floating ones. On Windows, UINT8 and INT8 are taken. */
enum { UNSIGNED_BYTE = FORMAT_COUNT, SIGNED_BYTE };
typedef struct { const char *data; int format, size; const float *table; int table_size; } Codes;
typedef struct { const float *scale, *zero, *bias; const Py_ssize_t *columns; Py_ssize_t width, skip; } Scaling;

INLINE void split_bytes(const char *restrict bytes, uint8_t *restrict out, Py_ssize_t count, int bits, int flip) {
    for (Py_ssize_t i = 0; i < count; i++)
        for (int k = 0; k < 8 / bits; k++)
            out[i * (8 / bits) + k] = (uint8_t)bytes[i] >> (k * bits ^ flip) & ((1 << bits) - 1);
}

INLINE uint32_t word_at(const char *words, Py_ssize_t index, int size) {
    if (size < 4) return size == 1 ? (uint8_t)words[index] : half_at(words, index);
    uint32_t word;
    memcpy(&word, words + 4 * index, 4);
    return word;
}

INLINE void split_words(const char *restrict words, uint8_t *restrict out, Py_ssize_t periods,
                        const Packing *packing, int size) {
    const Packing p = *packing;
    uint32_t mask = (1u << p.bits) - 1;
    /* The inner loop is the long one: along a row of words or, where a row is one word, across the periods. */
    for (Py_ssize_t at = 0; at < periods; at += p.inner == 1 ? RUN : 1)
        for (int k = 0; k < p.count; k++) {
            int shift = p.places[k] % (8 * size), rest = 8 * size - shift;
            const char *low = words + (at * p.period + p.places[k] / (8 * size)) * p.inner * size;
            const char *high = rest < p.bits ? low + p.inner * size : low; /* else the mask drops its bits */
            uint8_t *codes = out + (at * p.count + k) * p.inner;
            rest = Py_MIN(rest, 8);
#define CODE(index) (uint8_t)((word_at(low, index, size) >> shift | word_at(high, index, size) << rest) & mask)
            if (p.inner == 1)
                for (Py_ssize_t i = 0; i < Py_MIN(RUN, periods - at); i++) codes[i * p.count] = CODE(i * p.period);
            else
                for (Py_ssize_t i = 0; i < p.inner; i++) codes[i] = CODE(i);
#undef CODE
        }
}

/* There is one NaN, since which of two survives an operation is up to the compiler. */
INLINE float scaled(float code, float zero, float scale, float bias) {
    float value = (code - zero) * scale + bias;
    return float_of(pick(magnitude_of(value) > INFINITE, INFINITE | 0x400000, bits_of(value)));
}

/* ggml's most common blocks. */
enum { Q4_0, Q8_0, Q4_K, Q5_K, Q6_K, BLOCK_TYPE_COUNT };
static const struct { const char *name; int size, values; } BLOCK_TYPES[BLOCK_TYPE_COUNT] = {
    {"Q4_0", 18, 32}, {"Q8_0", 34, 32}, {"Q4_K", 144, 256}, {"Q5_K", 176, 256}, {"Q6_K", 210, 256}};

INLINE float scale_at(const uint8_t *field) { /* a little-endian float16 */
    return float_of(decode_half(field[0] | (uint32_t)field[1] << 8));
}

/* A scale, and 16 bytes: their low halves are the first codes, and their high halves the last. */
INLINE void decode_q4_0(const uint8_t *restrict block, float *restrict out) {
    float scale = scale_at(block);
    NOT_UNROLLED
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)((block[2 + i] & 15) - 8);
        out[16 + i] = scale * (float)((block[2 + i] >> 4) - 8);
    }
}

/* A scale, and 32 signed bytes. */
INLINE void decode_q8_0(const uint8_t *restrict block, float *restrict out) {
    float scale = scale_at(block);
    for (int i = 0; i < 32; i++) out[i] = scale * (int8_t)block[2 + i];
}

/* Two units, then 12 bytes with a 6-bit scale and minimum in those units for each of 8 groups.
   Q5_K has the codes' fifth bits next. Each 32 bytes of the rest hold two groups, a half each. */
INLINE void decode_q4_k(const uint8_t *restrict block, float *restrict out, int has_fifth_bits) {
    float scale_unit = scale_at(block), least_unit = scale_at(block + 2);
    for (int group = 0; group < 8; group++) {
        const uint8_t *own = block + 4 + group % 4, *codes = block + 16 + 32 * (has_fifth_bits + group / 2);
        float scale = scale_unit * (float)(group < 4 ? own[0] & 63 : (own[8] & 15) | own[0] >> 6 << 4);
        float least = least_unit * (float)(group < 4 ? own[4] & 63 : own[8] >> 4 | own[4] >> 6 << 4);
        for (int i = 0; i < 32; i++) {
            int code = (codes[i] >> group % 2 * 4 & 15) | (block[16 + i] >> group & has_fifth_bits) << 4;
            out[32 * group + i] = scale * (float)code - least;
        }
    }
}

/* The codes' low 4 bits, their high 2 bits, a signed scale for each 16, and the scales' unit. */
INLINE void decode_q6_k(const uint8_t *restrict block, float *restrict out) {
    float unit = scale_at(block + 208);
    for (int group = 0; group < 16; group++) {
        const uint8_t *low = block + group / 8 * 64 + group % 4 * 16;
        const uint8_t *high = block + 128 + group / 8 * 32 + group % 2 * 16;
        float scale = unit * (int8_t)block[192 + group];
        NOT_UNROLLED
        for (int i = 0; i < 16; i++) {
            int code = (low[i] >> (group & 4) & 15) | (high[i] >> (group & 6) & 3) << 4;
            out[16 * group + i] = scale * (float)(code - 32);
        }
    }
}
