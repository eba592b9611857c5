/* The loops. native.c includes this once for each instruction set, with LOOP(name) defined.
   Each works on one run of at most RUN values, which stays in the first-level cache. */

LOOP(widen)(const char *restrict source, int from, float *restrict out, int count) {
    Py_ssize_t i = 0;
    switch (from) {
    case FLOAT32:
        memcpy(out, source, 4 * (size_t)count);
        break;
    case BFLOAT16:
        for (; i < count; i++) out[i] = bfloat16_at(source, i);
        break;
    case FLOAT16:
#ifdef HAS_F16C
        for (; i + 8 <= count; i += 8)
            _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(source + 2 * i))));
#endif
        for (; i < count; i++) out[i] = float_of(decode_half(half_at(source, i)));
        break;
#ifdef HAS_F16C
    case E4M3FN: /* in wide vectors, this beats the table */
        for (; i < count; i++) out[i] = float_of(decode_byte((uint8_t)source[i], E4M3FN));
        break;
#endif
    default:
        for (; i < count; i++) out[i] = float_of(BYTE_VALUES[from][(uint8_t)source[i]]);
    }
}

LOOP(narrow)(const char *restrict values, char *restrict out, int to, int count) {
    Py_ssize_t i = 0;
    switch (to) {
    case FLOAT32:
        memcpy(out, values, 4 * (size_t)count);
        break;
    case BFLOAT16:
        for (; i < count; i++) put_half(out, i, encode(float_at(values, i), FORMATS[BFLOAT16]));
        break;
    case FLOAT16:
#ifdef HAS_F16C
        for (; i + 8 <= count; i += 8) {
            __m256 eight = _mm256_loadu_ps((const void *)(values + 4 * i));
            _mm_storeu_si128((void *)(out + 2 * i), _mm256_cvtps_ph(eight, 0));
        }
#endif
        for (; i < count; i++) put_half(out, i, encode(float_at(values, i), FORMATS[FLOAT16]));
        break;
    case E8M0FNU:
        for (; i < count; i++) out[i] = (char)encode_exponent(float_at(values, i));
        break;
#define BYTES(FORMAT)                                                                       \
    case FORMAT:                                                                            \
        for (; i < count; i++) out[i] = (char)encode(float_at(values, i), FORMATS[FORMAT]); \
        break;
        BYTES(E4M3FN) BYTES(E5M2) BYTES(E4M3FNUZ) BYTES(E5M2FNUZ)
#undef BYTES
    }
}

LOOP(count_losses)(const char *restrict values, Format to, int count, Losses *losses) {
    int overflows = 0, underflows = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        uint32_t magnitude = (uint32_t)magnitude_of(float_at(values, i));
        overflows += magnitude - to.overflows_from < (uint32_t)(INFINITE + !to.has_infinity - to.overflows_from);
        underflows += magnitude - 1 < (uint32_t)to.vanishes_to;
    }
    losses->overflows += overflows;
    losses->underflows += underflows;
}

LOOP(count_bfloat16_losses)(const char *restrict values, Format to, int count, Losses *losses) {
    uint16_t limit = bfloat16_from(to.overflows_from), too_large = (INFINITE >> 16) + !to.has_infinity - limit;
    uint16_t too_small = (uint16_t)(to.vanishes_to >> 16), overflows = 0, underflows = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        uint16_t magnitude = half_at(values, i) & 0x7FFF;
        overflows += (uint16_t)(magnitude - limit) < too_large;
        underflows += (uint16_t)(magnitude - 1) < too_small;
    }
    losses->overflows += overflows;
    losses->underflows += underflows;
}

/* Rounds to bfloat16 in a third of the steps, and tells whether that was right and lost no value. */
LOOP(narrow_ordinary)(const char *restrict values, char *restrict out, int count, int *is_right) {
    uint32_t least = UINT32_MAX, most = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        uint32_t bits = bits_of(float_at(values, i)), magnitude = bits & MAGNITUDE;
        put_half(out, i, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
        least = Py_MIN(least, magnitude - 1); /* which passes over zeros */
        most = Py_MAX(most, magnitude);
    }
    *is_right = least >= (uint32_t)FORMATS[BFLOAT16].vanishes_to && most < (uint32_t)FORMATS[BFLOAT16].overflows_from;
}

LOOP(cast)(const char *restrict source, int from, char *restrict out, int to, int count, Losses *losses) {
    if (from == BFLOAT16) {
        NAMED(count_bfloat16_losses)(source, FORMATS[to], count, losses);
        switch (to) {
#define BYTES(FORMAT)                                                            \
    case FORMAT:                                                                 \
        for (Py_ssize_t i = 0; i < count; i++)                                   \
            out[i] = (char)encode_bfloat16(half_at(source, i), FORMATS[FORMAT]); \
        return;
            BYTES(E4M3FN) BYTES(E5M2) BYTES(E4M3FNUZ) BYTES(E5M2FNUZ)
#undef BYTES
        }
    }
    ALIGNED float widened[RUN];
    if (from != FLOAT32) NAMED(widen)(source, from, widened, count);
    const char *values = from == FLOAT32 ? source : (const char *)widened;
    int is_done = 0;
    if (to == BFLOAT16) NAMED(narrow_ordinary)(values, out, count, &is_done);
    if (is_done) return;
    NAMED(narrow)(values, out, to, count);
    if (from != BFLOAT16 && to != FLOAT32) NAMED(count_losses)(values, FORMATS[to], count, losses);
}

LOOP(survey)(const float *restrict values, int count, Extent *extent) {
    int32_t least = INT32_MAX, most = INT32_MIN, zeros = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        int32_t rank = rank_of(bits_of(values[i]));
        least = rank < least ? rank : least;
        most = rank > most ? rank : most;
        zeros += magnitude_of(values[i]) == 0;
    }
    *extent = (Extent){least, most, zeros};
}

/* Of the distances from `origin`. Each lane sums in order, so every instruction set agrees. */
LOOP(sum)(const float *restrict values, int count, double origin, double *sum, double *squares) {
    double sums[LANES] = {0}, squared[LANES] = {0};
    Py_ssize_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        NOT_UNROLLED
        for (Py_ssize_t lane = 0; lane < LANES; lane++) {
            double distance = values[i + lane] - origin;
            sums[lane] += distance;
            squared[lane] += distance * distance;
        }
    }
    for (*sum = *squares = 0; i < count; i++) {
        double distance = values[i] - origin;
        *sum += distance;
        *squares += distance * distance;
    }
    for (Py_ssize_t lane = 0; lane < LANES; lane++) *sum += sums[lane], *squares += squared[lane];
}

/* Doubles that are not negative are in the order of their bits, and a NaN comes after them all. */
LOOP(compare)(const float *restrict a, const float *restrict b, int count, double atol, double rtol,
              Distances *found) {
    int64_t differing = 0, absolute = 0, relative = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        double distance = fabs((double)a[i] - b[i]), size = fabs((double)b[i]);
        int64_t gap = bits_of_double(distance);
        int64_t ratio = bits_of_double(distance / size) & -(int64_t)(gap != 0);
        differing += distance > atol + rtol * size;
        absolute = gap > absolute ? gap : absolute;
        relative = ratio > relative ? ratio : relative;
    }
    *found = (Distances){differing, double_of(absolute), double_of(relative)};
}

/* `compare` with no tolerance and in float32: rounded, but several times as quick. */
LOOP(estimate)(const float *restrict a, const float *restrict b, int count, Distances *found) {
    int32_t differing = 0, absolute = 0, relative = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        float distance = a[i] - b[i];
        int32_t gap = magnitude_of(distance), ratio = magnitude_of(distance / b[i]) & -(gap != 0);
        differing += gap != 0;
        absolute = gap > absolute ? gap : absolute;
        relative = ratio > relative ? ratio : relative;
    }
    *found = (Distances){differing, float_of((uint32_t)absolute), float_of((uint32_t)relative)};
}

/* Of the differences and of b. In float32, which the caller checks has not left its range. */
LOOP(squares)(const float *restrict a, const float *restrict b, int count, Squares *found) {
    float gaps[LANES] = {0}, sizes[LANES] = {0};
    Py_ssize_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        NOT_UNROLLED
        for (Py_ssize_t lane = 0; lane < LANES; lane++) {
            float gap = a[i + lane] - b[i + lane];
            gaps[lane] += gap * gap;
            sizes[lane] += b[i + lane] * b[i + lane];
        }
    }
    for (*found = (Squares){0}; i < count; i++) {
        found->gaps += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
        found->sizes += (double)b[i] * b[i];
    }
    for (Py_ssize_t lane = 0; lane < LANES; lane++) found->gaps += gaps[lane], found->sizes += sizes[lane];
}

LOOP(hash)(const float *restrict values, uint32_t *restrict out, int count, uint32_t *total) {
    uint32_t sum = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        uint32_t bits = bits_of(values[i]), mixed = (bits ^ bits >> 15) * 0x9E3779B1u;
        sum += out[i] = mixed ^ mixed >> 13;
    }
    *total += sum;
}

/* Adds weighted values to a total, or with `is_first` begins one. */
LOOP(accumulate)(float *restrict total, const char *source, int from, int count, float weight, int is_first) {
    ALIGNED float widened[RUN];
    if (from != FLOAT32 && from != BFLOAT16) NAMED(widen)(source, from, widened, count), source = (char *)widened;
#define ADD(VALUE)                                                                     \
    if (is_first) for (Py_ssize_t i = 0; i < count; i++) total[i] = weight * VALUE;    \
    else for (Py_ssize_t i = 0; i < count; i++) total[i] += weight * VALUE;
    if (from == BFLOAT16) { ADD(bfloat16_at(source, i)) }
    else { ADD(float_at(source, i)) }
#undef ADD
}

/* Adds rows x inner times inner x width. A strip of the right factor stays in the cache for all rows. */
LOOP(multiply)(char *restrict total, const char *restrict left, const char *restrict right,
               Py_ssize_t rows, Py_ssize_t inner, Py_ssize_t width) {
    Py_ssize_t at = 0;
    for (; at + STRIP <= width; at += STRIP)
        for (Py_ssize_t row = 0; row < rows; row++) {
            float sums[STRIP];
            char *out = total + 4 * (row * width + at);
            for (Py_ssize_t i = 0; i < STRIP; i++) sums[i] = float_at(out, i);
            for (Py_ssize_t k = 0; k < inner; k++) {
                float factor = float_at(left, row * inner + k);
                const char *strip = right + 4 * (k * width + at);
                for (Py_ssize_t i = 0; i < STRIP; i++) sums[i] += factor * float_at(strip, i);
            }
            for (Py_ssize_t i = 0; i < STRIP; i++) memcpy(out + 4 * i, sums + i, 4);
        }
    for (Py_ssize_t row = 0; at < width && row < rows; row++)
        for (Py_ssize_t k = 0; k < inner; k++) {
            float factor = float_at(left, row * inner + k);
            char *out = total + 4 * row * width;
            for (Py_ssize_t i = at; i < width; i++) {
                float sum = float_at(out, i) + factor * float_at(right + 4 * k * width, i);
                memcpy(out + 4 * i, &sum, 4);
            }
        }
}

#include "change_loops.h"
#include "code_loops.h"

static const Loops NAMED(loops) = {
    NAMED(widen),    NAMED(cast),    NAMED(survey), NAMED(sum),        NAMED(compare),
    NAMED(estimate), NAMED(squares), NAMED(hash),   NAMED(accumulate), NAMED(multiply),
    NAMED(unpack),   NAMED(widen_codes), NAMED(scale_run), NAMED(decode_blocks),
    NAMED(encode_q8_0),
    NAMED(subtract), NAMED(count_digits), NAMED(add_magnitudes), NAMED(add_products),
    NAMED(add_term), NAMED(add_mixed)};

#undef LOOP
#undef NAMED
#undef HAS_F16C
