/* The loops on a model's change from its base. loops.h includes this. Each works on at most
   CHANGE_RUN values. changes.py says the same in NumPy. */

LOOP(subtract)(const char *restrict values, int format, const char *restrict base, int base_format,
               float *restrict out, int count) {
    if (format == BFLOAT16 && base_format == BFLOAT16) {
        for (Py_ssize_t i = 0; i < count; i++) out[i] = finite_or_zero(bfloat16_at(values, i) - bfloat16_at(base, i));
        return;
    }
    ALIGNED float origin[CHANGE_RUN];
    NAMED(widen)(values, format, out, count);
    NAMED(widen)(base, base_format, origin, count);
    for (Py_ssize_t i = 0; i < count; i++) out[i] = finite_or_zero(out[i] - origin[i]);
}

/* Counts the upper 16 bits of all magnitudes, or the lower 16 of those whose upper ones are `prefix`. */
LOOP(count_digits)(const float *restrict changes, int count, int shift, uint32_t prefix, uint32_t *restrict counts) {
    if (shift) {
        ALIGNED uint16_t digits[CHANGE_RUN];
        for (Py_ssize_t i = 0; i < count; i++) digits[i] = (uint16_t)(magnitude_of(changes[i]) >> 16);
        for (Py_ssize_t i = 0; i < count; i++) counts[digits[i]]++;
        return;
    }
    /* Most differences of narrow values end in 16 zeros. The few others are found one by one. */
    ALIGNED char is_other[CHANGE_RUN];
    uint32_t zeros = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        uint32_t digit = (uint32_t)magnitude_of(changes[i]) - (prefix << 16);
        zeros += digit == 0;
        is_other[i] = digit - 1 < 0xFFFF;
    }
    counts[0] += zeros;
    for (char *at = is_other; (at = memchr(at, 1, (size_t)(is_other + count - at))); at++)
        counts[bits_of(changes[at - is_other]) & 0xFFFF]++;
}

LOOP(add_magnitudes)(const float *restrict changes, Term term, int64_t start, double *restrict sums, int count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        sums[i] += fabs((double)changes[i]);
        sums[CHANGE_RUN + i] += fabs((double)thin(changes[i], term, 1, start, (int)i));
    }
}

LOOP(add_products)(const float *restrict a, const float *restrict b, double *restrict sums, int count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        sums[i] += (double)a[i] * a[i];
        sums[CHANGE_RUN + i] += (double)b[i] * b[i];
        sums[2 * CHANGE_RUN + i] += (double)a[i] * b[i];
    }
}

LOOP(add_term)(const float *values, const float *base, Term term, int votes, int64_t start, Tally *tally, int count) {
    int draws = term.limit != UINT32_MAX;
    if (draws && votes) add_to_tally(values, base, term, 1, 1, start, tally, count);
    else if (draws) add_to_tally(values, base, term, 1, 0, start, tally, count);
    else if (votes) add_to_tally(values, base, term, 0, 1, start, tally, count);
    else add_to_tally(values, base, term, 0, 0, start, tally, count);
}

/* Adds the mixed change to the base, and clears the tally for the next run. */
LOOP(add_mixed)(const float *restrict base, Tally *restrict tally, int votes, int normalizes, float *restrict out,
                int count) {
    for (Py_ssize_t i = 0; votes && i < count; i++) {
        float total = tally->total[i];
        float sum = float_of(pick(total < 0, bits_of(tally->down[i]), bits_of(tally->up[i])));
        float weights = float_of(pick(total < 0, bits_of(tally->down_weights[i]), bits_of(tally->up_weights[i])));
        float divisor = float_of(pick(normalizes & (weights != 0), bits_of(weights), bits_of(1)));
        tally->total[i] = sum / divisor + (total - total);
        tally->up[i] = tally->down[i] = tally->up_weights[i] = tally->down_weights[i] = 0;
    }
    for (Py_ssize_t i = 0; i < count; i++) { /* -0 + 0 would be 0 */
        out[i] = float_of(pick(tally->total[i] == 0, bits_of(base[i]), bits_of(base[i] + tally->total[i])));
        tally->total[i] = 0;
    }
}
