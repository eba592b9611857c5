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

INLINE uint32_t draw(uint64_t key, uint64_t position) {
    uint32_t x = (uint32_t)position + (uint32_t)key;
    x = (x ^ x >> 16) * 0x9E3779B1u;
    x = ((x ^ x >> 15) + (uint32_t)(key >> 32) + (uint32_t)(position >> 32)) * 0x85EBCA6Bu;
    return (x ^ x >> 13) * 0xC2B2AE35u;
}
