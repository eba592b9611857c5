/* The loops on a model's change from its base. loops.h includes this. Each works on at most
   CHANGE_RUN values. changes.py says the same in NumPy. */

/* A change that is not finite counts as 0. */
LOOP(subtract)(float *restrict values, const float *restrict base, int count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        float change = values[i] - base[i];
        values[i] = float_of(pick(magnitude_of(change) < INFINITE, bits_of(change), 0));
    }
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

LOOP(count_from)(int64_t start, int64_t *restrict positions, int count) {
    for (Py_ssize_t i = 0; i < count; i++) positions[i] = start + i;
}

/* Copies the changes, with 0 for those that the term drops. */
LOOP(thin)(const float *restrict changes, const int64_t *restrict positions, const Term *term, float *restrict out,
           int count) {
    Term t = *term;
    if (t.threshold) {
        for (Py_ssize_t i = 0; i < count; i++) {
            int is_kept = magnitude_of(changes[i]) >= (int32_t)t.threshold + (positions[i] > t.last);
            out[i] = float_of(pick(is_kept, bits_of(changes[i]), 0));
        }
    } else if (t.limit != UINT32_MAX) {
        for (Py_ssize_t i = 0; i < count; i++)
            out[i] = float_of(pick(draw(t.key, (uint64_t)positions[i]) <= t.limit, bits_of(changes[i]), 0));
    } else memcpy(out, changes, 4 * (size_t)count);
}

LOOP(add_magnitudes)(const float *restrict values, double *restrict sums, int count) {
    for (Py_ssize_t i = 0; i < count; i++) sums[i] += fabs((double)values[i]);
}

LOOP(add_products)(const float *restrict a, const float *restrict b, double *restrict sums, int count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        sums[i] += (double)a[i] * a[i];
        sums[CHANGE_RUN + i] += (double)b[i] * b[i];
        sums[2 * CHANGE_RUN + i] += (double)a[i] * b[i];
    }
}

LOOP(add_term)(float *restrict values, const float *restrict base, const int64_t *restrict positions,
               const Term *term, int votes, Tally *restrict tally, int count) {
    ALIGNED float kept[CHANGE_RUN];
    float scale = term->scale, weight = term->weight;
    for (Py_ssize_t i = 0; i < count; i++) values[i] -= base[i];
    NAMED(thin)(values, positions, term, kept, count);
    for (Py_ssize_t i = 0; i < count; i++) {
        kept[i] = kept[i] * scale * weight;
        tally->total[i] += kept[i] + (values[i] - values[i]); /* NaN for one that is not finite, even if dropped */
    }
    if (!votes) return;
    for (Py_ssize_t i = 0; i < count; i++) {
        int is_up = kept[i] > 0, is_down = kept[i] < 0;
        tally->up[i] += float_of(pick(is_up, bits_of(kept[i]), 0));
        tally->down[i] += float_of(pick(is_down, bits_of(kept[i]), 0));
        tally->up_weights[i] += float_of(pick(is_up, bits_of(weight), 0));
        tally->down_weights[i] += float_of(pick(is_down, bits_of(weight), 0));
    }
}

/* Adds the mixed change to the base. */
LOOP(add_mixed)(float *restrict base, Tally *restrict tally, int votes, int normalizes, int count) {
    if (votes) {
        for (Py_ssize_t i = 0; i < count; i++) {
            float total = tally->total[i];
            float sum = float_of(pick(total < 0, bits_of(tally->down[i]), bits_of(tally->up[i])));
            float weights = float_of(pick(total < 0, bits_of(tally->down_weights[i]), bits_of(tally->up_weights[i])));
            float divisor = float_of(pick(normalizes & (weights != 0), bits_of(weights), bits_of(1)));
            tally->total[i] = sum / divisor + (total - total);
        }
    }
    for (Py_ssize_t i = 0; i < count; i++) /* -0 + 0 would be 0 */
        base[i] = float_of(pick(tally->total[i] == 0, bits_of(base[i]), bits_of(base[i] + tally->total[i])));
}
