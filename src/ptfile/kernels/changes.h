/* What the loops on changes take. changes.py explains the fields. */

#define CHANGE_RUN 512 /* values at a time, and the number of partial sums: LANES in changes.py */

typedef struct {
    float weight, scale;
    unsigned int threshold;
    long long last;
    unsigned long long key;
    unsigned int limit;
} Term;

typedef struct {
    float total[CHANGE_RUN], up[CHANGE_RUN], down[CHANGE_RUN], up_weights[CHANGE_RUN], down_weights[CHANGE_RUN];
} Tally;

INLINE float finite_or_zero(float change) { return float_of(pick(magnitude_of(change) < INFINITE, bits_of(change), 0)); }

/* The random number for position `start + i`, in 32 bits throughout. */
INLINE uint32_t draw(uint64_t key, int64_t start, int i) {
    uint32_t low = (uint32_t)start + (uint32_t)i, high = (uint32_t)(start >> 32) + (low < (uint32_t)start);
    uint32_t x = low + (uint32_t)key;
    x = (x ^ x >> 16) * 0x9E3779B1u;
    x = ((x ^ x >> 15) + (uint32_t)(key >> 32) + high) * 0x85EBCA6Bu;
    return (x ^ x >> 13) * 0xC2B2AE35u;
}

/* The change at position `start + i`, or 0 if the term drops it. `draws` is a constant, which spares the others the hash. */
INLINE float thin(float change, Term term, int draws, int64_t start, int i) {
    int last = (int)Py_MAX(Py_MIN(term.last - start, CHANGE_RUN), -1);
    int is_kept = draws ? draw(term.key, start, i) <= term.limit
                        : (uint32_t)magnitude_of(change) >= term.threshold + (i > last);
    return float_of(pick(is_kept, bits_of(change), 0));
}

INLINE void add_to_tally(const float *restrict values, const float *restrict base, Term term, int draws, int votes,
                         int64_t start, Tally *restrict tally, int count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        float change = values[i] - base[i], kept = thin(change, term, draws, start, (int)i) * term.scale * term.weight;
        tally->total[i] += kept + (change - change); /* NaN for one that is not finite, even if it is dropped */
        if (votes) {
            tally->up[i] += float_of(pick(kept > 0, bits_of(kept), 0));
            tally->down[i] += float_of(pick(kept < 0, bits_of(kept), 0));
            tally->up_weights[i] += float_of(pick(kept > 0, bits_of(term.weight), 0));
            tally->down_weights[i] += float_of(pick(kept < 0, bits_of(term.weight), 0));
        }
    }
}
