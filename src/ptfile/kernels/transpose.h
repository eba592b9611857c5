/* A copy between two strided arrays, in squares that the cache holds. */

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#define LINE 64   /* bytes of the cache's lines */
#define STRETCH 256 /* source rows at a time: a target row gets this many elements in one go */

typedef struct {
    Py_ssize_t length, from, to; /* an axis, and its strides in the source and the target */
} Axis;

/* `along` is the source's closest axis, and `across` the target's. */
INLINE void copy_square(const char *source, char *target, Axis along, Axis across, size_t size) {
    const int side = 16 / (int)size; /* of the squares that vectors transpose */
    Py_ssize_t i = 0, even = across.length - across.length % side;
#if defined(__SSE2__)
    if (size == 4 && along.from == 4 && across.to == 4)
        for (; i + 4 <= along.length; i += 4)
            for (Py_ssize_t j = 0; j < even; j += 4) {
                __m128 rows[4];
                for (int k = 0; k < 4; k++) memcpy(rows + k, source + 4 * i + (j + k) * across.from, 16);
                _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
                for (int k = 0; k < 4; k++) memcpy(target + (i + k) * along.to + 4 * j, rows + k, 16);
            }
    if (size <= 2 && along.from == (int)size && across.to == (int)size)
        for (; i + side <= along.length; i += side)
            for (Py_ssize_t j = 0; j < even; j += side) {
                __m128i rows[16], mixed[16];
                for (int k = 0; k < side; k++) memcpy(rows + k, source + size * i + (j + k) * across.from, 16);
                for (int round = 1; round < side; round *= 2) { /* log2(side) perfect shuffles transpose it */
                    for (int k = 0; k < side / 2; k++) {
                        __m128i a = rows[k], b = rows[k + side / 2];
                        mixed[2 * k] = size == 1 ? _mm_unpacklo_epi8(a, b) : _mm_unpacklo_epi16(a, b);
                        mixed[2 * k + 1] = size == 1 ? _mm_unpackhi_epi8(a, b) : _mm_unpackhi_epi16(a, b);
                    }
                    for (int k = 0; k < side; k++) rows[k] = mixed[k];
                }
                for (int k = 0; k < side; k++) memcpy(target + (i + k) * along.to + size * j, rows + k, 16);
            }
#endif
    /* What the vectors left: the ends of their rows, and the rows after those. */
    const Py_ssize_t done = i;
    for (i = even < across.length ? 0 : done; i < along.length; i++)
        for (Py_ssize_t j = i < done ? even : 0; j < across.length; j++)
            memcpy(target + i * along.to + j * across.to, source + i * along.from + j * across.from, size);
}

INLINE void copy_plane(const char *source, char *target, Axis along, Axis across, size_t size) {
    Py_ssize_t width = LINE / (Py_ssize_t)size;
    for (Py_ssize_t j = 0; j < across.length; j += STRETCH)
        for (Py_ssize_t i = 0; i < along.length; i += width) {
            Axis few = along, many = across;
            few.length = Py_MIN(width, along.length - i);
            many.length = Py_MIN(STRETCH, across.length - j);
#if defined(__GNUC__)
            /* The processor does not foresee such short rows: the next square's are asked for. */
            for (Py_ssize_t row = i + width; row < Py_MIN(i + 2 * width, along.length); row++) {
                char *start = target + row * along.to + j * across.to;
                for (Py_ssize_t k = 0; k < many.length; k += width) __builtin_prefetch(start + k * across.to, 1);
                __builtin_prefetch(start + (many.length - 1) * across.to, 1);
            }
#endif
            copy_square(source + i * along.from + j * across.from,
                        target + i * along.to + j * across.to, few, many, size);
        }
}

/* The last two axes are the plane's. */
static void copy_axes(const char *source, char *target, const Axis *axes, int count, size_t size) {
    if (count > 2)
        for (Py_ssize_t i = 0; i < axes->length; i++)
            copy_axes(source + i * axes->from, target + i * axes->to, axes + 1, count - 1, size);
    else if (size == 1) copy_plane(source, target, axes[0], axes[1], 1);
    else if (size == 2) copy_plane(source, target, axes[0], axes[1], 2);
    else if (size == 4) copy_plane(source, target, axes[0], axes[1], 4);
    else if (size == 8) copy_plane(source, target, axes[0], axes[1], 8);
    else copy_plane(source, target, axes[0], axes[1], 16);
}
