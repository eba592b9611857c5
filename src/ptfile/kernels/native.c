/* The compiled kernels: arithmetic on buffers whose sizes are checked here. No parsing, no I/O. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

#define RUN 2048
#define LANES 16
#define STRIP 64
#if defined(__GNUC__) && !defined(__clang__)
#define NOT_UNROLLED _Pragma("GCC unroll 4") /* unrolled any further, it is not vectorised */
#else
#define NOT_UNROLLED
#endif

#include "formats.h"
#include "changes.h"
#include "codes.h"
#include "transpose.h"

typedef struct { long long overflows, underflows; } Losses;
typedef struct { int32_t least, most, zeros; } Extent; /* the ends are ranks */
typedef struct { long long differing; double absolute, relative; } Distances;
typedef struct { double gaps, sizes; } Squares;
typedef struct { long long count, zeros, nan, inf; double least, most, mean, spread; } Moments;
typedef struct {
    void (*widen)(const char *, int, float *, int);
    void (*cast)(const char *, int, char *, int, int, Losses *);
    void (*survey)(const float *, int, Extent *);
    void (*sum)(const float *, int, double, double *, double *);
    void (*compare)(const float *, const float *, int, double, double, Distances *);
    void (*estimate)(const float *, const float *, int, Distances *);
    void (*squares)(const float *, const float *, int, Squares *);
    void (*hash)(const float *, uint32_t *, int, uint32_t *);
    void (*accumulate)(float *, const char *, int, int, float, int);
    void (*multiply)(char *, const char *, const char *, Py_ssize_t, Py_ssize_t, Py_ssize_t);
    void (*unpack)(const char *, uint8_t *, Py_ssize_t, const Packing *);
    void (*widen_codes)(const Codes *, Py_ssize_t, float *, int);
    void (*scale_run)(const float *, float *, int, const Scaling *, Py_ssize_t, Py_ssize_t);
    void (*decode_blocks)(const uint8_t *, int, float *, Py_ssize_t);
    void (*encode_q8_0)(const float *, uint8_t *, int, int32_t *);
    void (*subtract)(const char *, int, const char *, int, float *, int);
    void (*count_digits)(const float *, int, int, uint32_t, uint32_t *);
    void (*add_magnitudes)(const float *, Term, int64_t, double *, int);
    void (*add_products)(const float *, const float *, double *, int);
    void (*add_term)(const float *, const float *, Term, int, int64_t, Tally *, int);
    void (*add_mixed)(const float *, Tally *, int, int, float *, int);
} Loops;

static uint32_t BYTE_VALUES[FORMAT_COUNT][256];

/* An integer in the order of the floats, with NaNs at both ends. It is its own inverse. */
INLINE int32_t rank_of(uint32_t bits) { return (int32_t)(bits ^ (0u - (bits >> 31)) >> 1); }

#define NAMED(name) baseline_##name
#define LOOP(name) static void NAMED(name)
#include "loops.h"

#if defined(__GNUC__) && defined(__x86_64__)
#define IS_X86
#include <immintrin.h>
#define HAS_F16C
#define NAMED(name) avx2_##name
#define LOOP(name) __attribute__((target("avx2,f16c"))) static void NAMED(name)
#include "loops.h"
#define HAS_F16C
#define NAMED(name) avx512_##name
#define LOOP(name) __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c"))) static void NAMED(name)
#include "loops.h"
#endif

static struct { const char *name; const Loops *loops; } sets[3] = {{"baseline", &baseline_loops}};
static int set_count = 1;
static const Loops *loops = &baseline_loops;

#define EACH_RUN(total) \
    for (Py_ssize_t at = 0, count; (count = Py_MIN(RUN, (total) - at)) > 0; at += RUN)

typedef struct { Py_buffer view; int format; } Values;

static char *place(const Values *values, Py_ssize_t at) {
    return (char *)values->view.buf + at * FORMATS[values->format].size;
}

static void widen(const Values *values, Py_ssize_t at, float *out, Py_ssize_t count) {
    loops->widen(place(values, at), values->format, out, (int)count);
}

static int to_format(PyObject *name, int *format) {
    for (*format = 0; PyUnicode_Check(name) && *format < FORMAT_COUNT; ++*format)
        if (!PyUnicode_CompareWithASCIIString(name, FORMATS[*format].name)) return 1;
    PyErr_Format(PyExc_ValueError, "no kernel takes %R", name);
    return 0;
}

/* How many values each holds, or -1 with an exception. */
static Py_ssize_t common_length(const Values *a, const Values *b) {
    Py_ssize_t size = FORMATS[a->format].size, length = a->view.len / size;
    if (a->view.len % size == 0 && b->view.len == length * FORMATS[b->format].size) return length;
    PyErr_SetString(PyExc_ValueError, "the buffers do not hold the same number of whole values");
    return -1;
}

static PyObject *cast(PyObject *module, PyObject *args) {
    Values source, target;
    if (!PyArg_ParseTuple(args, "y*O&w*O&", &source.view, to_format, &source.format, &target.view,
                          to_format, &target.format))
        return NULL;
    Py_ssize_t length = common_length(&source, &target);
    Losses losses = {0};
    Py_BEGIN_ALLOW_THREADS
    EACH_RUN(length)
        loops->cast(place(&source, at), source.format, place(&target, at), target.format, (int)count, &losses);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&source.view);
    PyBuffer_Release(&target.view);
    return length < 0 ? NULL : Py_BuildValue("LL", losses.overflows, losses.underflows);
}

static void add_moments(Moments *total, float *values, int count) {
    Extent extent;
    loops->survey(values, count, &extent);
    if (extent.most >= INFINITE || extent.least <= rank_of(0x80000000 | INFINITE)) {
        int finite = 0;
        for (int i = 0; i < count; i++) {
            if (isnan(values[i])) total->nan++;
            else if (isinf(values[i])) total->inf++;
            else values[finite++] = values[i];
        }
        if (!(count = finite)) return;
        loops->survey(values, count, &extent);
    }
    double least = float_of((uint32_t)rank_of((uint32_t)extent.least));
    double most = float_of((uint32_t)rank_of((uint32_t)extent.most));
    total->least = fmin(total->least, least);
    total->most = fmax(total->most, most);
    total->zeros += extent.zeros;
    /* Measured from within their range, the squares cancel by no more than a factor of RUN.
       The point of it that is nearest to zero swamps none of the values. */
    double origin = least > 0 ? least : most < 0 ? most : 0, sum, squares, before = (double)total->count;
    loops->sum(values, count, origin, &sum, &squares);
    double shift = origin + sum / count - total->mean, share = count / (before + count);
    total->spread += fmax(squares - sum * sum / count, 0) + shift * shift * before * share;
    total->mean += shift * share;
    total->count += count;
}

static PyObject *moments(PyObject *module, PyObject *args) {
    Values source;
    if (!PyArg_ParseTuple(args, "y*O&", &source.view, to_format, &source.format)) return NULL;
    Py_ssize_t length = common_length(&source, &source);
    Moments found = {.least = INFINITY, .most = -INFINITY};
    ALIGNED float values[RUN];
    Py_BEGIN_ALLOW_THREADS
    EACH_RUN(length) {
        widen(&source, at, values, count);
        add_moments(&found, values, (int)count);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&source.view);
    if (length < 0) return NULL;
    return Py_BuildValue("LLLLdddd", found.count, found.zeros, found.nan, found.inf, found.least,
                         found.most, found.mean, found.spread);
}

/* Counts a run's differences, if an estimate shows that none exceeds the largest so far. */
static int add_lesser_distances(Distances *total, const float *a, const float *b, int count, int are_narrow) {
    Distances run;
    loops->estimate(a, b, count, &run);
    double margin = 1 + 0x1p-22; /* for two roundings */
    int is_lesser = run.absolute * margin <= total->absolute && run.relative * margin <= total->relative;
    /* Narrow types meet their largest again and again. Between close values of so few bits, float32
       has each difference exactly, and tells all ratios apart. */
    if (are_narrow && run.relative < 0.5)
        is_lesser = run.absolute <= total->absolute && run.relative <= (float)fmin(total->relative, 1);
    if (!is_lesser || !isfinite(run.absolute)) return 0;
    total->differing += run.differing;
    return 1;
}

static void add_distances(Distances *total, float *a, float *b, int count, double atol, double rtol) {
    Distances run;
    loops->compare(a, b, count, atol, rtol, &run);
    if (!isfinite(run.absolute)) { /* such a value is as far as can be from all but its like */
        int finite = 0, unlike = 0;
        for (int i = 0; i < count; i++) {
            if (isfinite(a[i]) && isfinite(b[i])) a[finite] = a[i], b[finite++] = b[i];
            else unlike += a[i] != b[i] && !(isnan(a[i]) && isnan(b[i]));
        }
        loops->compare(a, b, finite, atol, rtol, &run);
        if (unlike) run.absolute = run.relative = INFINITY;
        if (isfinite(atol + rtol)) run.differing += unlike;
    }
    total->differing += run.differing;
    total->absolute = fmax(total->absolute, run.absolute);
    total->relative = fmax(total->relative, run.relative);
}

static void add_squares(Squares *total, const float *a, const float *b, int count) {
    Squares run;
    loops->squares(a, b, count, &run);
    if (!isfinite(run.gaps + run.sizes) || run.sizes < 1e-20) {
        run = (Squares){0};
        for (int i = 0; i < count; i++) {
            double gap = (double)a[i] - b[i];
            if (isfinite(gap)) run.gaps += gap * gap, run.sizes += (double)b[i] * b[i];
        }
    }
    total->gaps += run.gaps;
    total->sizes += run.sizes;
}

static PyObject *distances(PyObject *module, PyObject *args) {
    Values old, new;
    double atol, rtol;
    if (!PyArg_ParseTuple(args, "y*O&y*O&dd", &old.view, to_format, &old.format, &new.view,
                          to_format, &new.format, &atol, &rtol))
        return NULL;
    Py_ssize_t length = common_length(&old, &new);
    Distances found = {0};
    Squares squares = {0};
    int are_narrow = old.format != FLOAT32 && new.format != FLOAT32;
    ALIGNED float a[RUN], b[RUN];
    Py_BEGIN_ALLOW_THREADS
    EACH_RUN(length) {
        widen(&old, at, a, count);
        widen(&new, at, b, count);
        add_squares(&squares, a, b, (int)count);
        if (!memcmp(a, b, 4 * (size_t)count)) continue;
        if (atol || rtol || !add_lesser_distances(&found, a, b, (int)count, are_narrow))
            add_distances(&found, a, b, (int)count, atol, rtol);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&old.view);
    PyBuffer_Release(&new.view);
    if (length < 0) return NULL;
    return Py_BuildValue("Ldddd", found.differing, found.absolute, found.relative, squares.gaps, squares.sizes);
}

/* The sum of the values' hashes, each as another format rounds it. `out` gets them, unless it is empty. */
static PyObject *hash(PyObject *module, PyObject *args) {
    Values source, out = {.format = FLOAT32};
    int rounding;
    if (!PyArg_ParseTuple(args, "y*O&O&w*", &source.view, to_format, &source.format, to_format, &rounding, &out.view))
        return NULL;
    Py_ssize_t length = common_length(&source, out.view.len ? &out : &source);
    uint32_t total = 0;
    Losses ignored = {0};
    ALIGNED float values[RUN];
    ALIGNED uint32_t scratch[RUN];
    Py_BEGIN_ALLOW_THREADS
    EACH_RUN(length) {
        if (rounding == source.format) widen(&source, at, values, count);
        else {
            loops->cast(place(&source, at), source.format, (char *)scratch, rounding, (int)count, &ignored);
            loops->widen((char *)scratch, rounding, values, (int)count);
        }
        loops->hash(values, scratch, (int)count, &total);
        if (out.view.len) memcpy(place(&out, at), scratch, 4 * (size_t)count);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&source.view);
    PyBuffer_Release(&out.view);
    return length < 0 ? NULL : PyLong_FromUnsignedLong(total);
}

/* Whether a buffer is exactly so many rows of so many items. */
static int has_shape(const Py_buffer *view, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t size) {
    return rows > 0 && view->len % size == 0 && view->len / size % rows == 0 && view->len / size / rows == columns;
}

static PyObject *multiply(PyObject *module, PyObject *args) {
    Py_buffer total, left, right;
    Py_ssize_t rows, inner, width;
    if (!PyArg_ParseTuple(args, "w*y*y*nnn", &total, &left, &right, &rows, &inner, &width)) return NULL;
    int fits = has_shape(&total, rows, width, 4) && has_shape(&left, rows, inner, 4) && has_shape(&right, inner, width, 4);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        loops->multiply(total.buf, left.buf, right.buf, rows, inner, width);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&total);
    PyBuffer_Release(&left);
    PyBuffer_Release(&right);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the matrices do not match");
}

static PyObject *copy_across(PyObject *module, PyObject *args) {
    PyObject *from, *to;
    Py_buffer source, target;
    if (!PyArg_ParseTuple(args, "OO", &from, &to)) return NULL;
    if (PyObject_GetBuffer(from, &source, PyBUF_STRIDES)) return NULL;
    if (PyObject_GetBuffer(to, &target, PyBUF_STRIDED)) return PyBuffer_Release(&source), NULL;
    Axis axes[PyBUF_MAX_NDIM];
    Py_ssize_t size = source.itemsize;
    int fits = source.ndim == target.ndim && source.ndim >= 2 && source.ndim <= PyBUF_MAX_NDIM &&
               size == target.itemsize && size > 0 && 16 % size == 0;
    for (int i = 0; fits && i < source.ndim; i++) {
        axes[i] = (Axis){source.shape[i], source.strides[i], target.strides[i]};
        fits = source.shape[i] == target.shape[i];
    }
    if (fits && source.len) {
        Py_BEGIN_ALLOW_THREADS
        copy_axes(source.buf, target.buf, axes, source.ndim, (size_t)size);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the arrays do not match");
}

static int is_aligned(const Py_buffer *view, size_t size) { return (uintptr_t)view->buf % size == 0; }

/* Checks that each code lies within its period, and finds whether bytes can be split one by one. */
static int check_packing(Packing *p) {
    int is_word = p->word_size == 1 || p->word_size == 2 || p->word_size == 4;
    if (!is_word || p->bits < 1 || p->bits > 8 || p->period < 1 || p->period > 8 || p->inner < 1) return 0;
    int span = 8 * p->word_size * p->period, flip = p->bits == 4 && p->places[0] == 4 ? 4 : 0;
    p->splits_bytes = PY_LITTLE_ENDIAN && p->inner == 1 && p->bits > 1 && 8 % p->bits == 0 && p->count * p->bits == span;
    for (int k = 0; k < p->count; k++) {
        if (p->places[k] + p->bits > span) return 0;
        p->splits_bytes &= p->places[k] == (k * p->bits ^ flip);
    }
    return 1;
}

static PyObject *unpack(PyObject *module, PyObject *args) {
    Py_buffer words, out;
    Packing p;
    Py_ssize_t count, periods;
    if (!PyArg_ParseTuple(args, "y*w*nniiiy#", &words, &out, &periods, &p.inner, &p.word_size, &p.bits,
                          &p.period, &p.places, &count))
        return NULL;
    p.count = (int)count;
    int fits = count > 0 && count <= MOST_PLACES && check_packing(&p) &&
               has_shape(&words, periods, p.inner, p.period * p.word_size) && has_shape(&out, periods, p.inner, count);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        loops->unpack(words.buf, out.buf, periods, &p);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&words);
    PyBuffer_Release(&out);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the buffers do not match the packing");
}

static int to_code_format(PyObject *name, Codes *codes) {
    codes->size = 1;
    if (PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "uint8")) codes->format = UNSIGNED_BYTE;
    else if (PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "int8")) codes->format = SIGNED_BYTE;
    else if (to_format(name, &codes->format)) codes->size = FORMATS[codes->format].size;
    else return 0;
    return 1;
}

/* Whether a buffer is `count` indexes, each below `limit`. */
static int are_indexes(const Py_buffer *view, Py_ssize_t count, Py_ssize_t limit) {
    int fits = has_shape(view, 1, count, sizeof(Py_ssize_t)) && is_aligned(view, sizeof(Py_ssize_t));
    for (Py_ssize_t i = 0; fits && i < count; i++) fits = ((const size_t *)view->buf)[i] < (size_t)limit;
    return fits;
}

/* `scale_codes` of codes.py: each run is cast while it is in the cache.
   An empty `table` or `columns` stands for none. */
static PyObject *scale(PyObject *module, PyObject *args) {
    enum { OUT, CODES, SCALE, ZERO, BIAS, TABLE, ROWS, COLUMNS, COUNT };
    Py_buffer v[COUNT];
    Codes codes;
    int to;
    Losses losses = {0};
    Py_ssize_t height, length, term_rows, term_columns, width, skip;
    if (!PyArg_ParseTuple(args, "w*O&y*(nn)O&y*y*y*y*(nn)y*y*nn", v + OUT, to_format, &to, v + CODES, &height, &length,
                          to_code_format, &codes, v + TABLE, v + SCALE, v + ZERO, v + BIAS, &term_rows,
                          &term_columns, v + ROWS, v + COLUMNS, &width, &skip))
        return NULL;
    Py_ssize_t entries = v[TABLE].len / 4;
    int fits = length > 0 && has_shape(v + OUT, height, length, FORMATS[to].size) &&
               has_shape(v + CODES, height, length, codes.size) && are_indexes(v + ROWS, height, term_rows) &&
               (!entries || (codes.format == UNSIGNED_BYTE && entries <= 256 && !(entries & (entries - 1))));
    for (int i = SCALE; i <= TABLE; i++) fits = fits && (!v[i].len || is_aligned(v + i, 4));
    for (int i = SCALE; i <= BIAS; i++) fits = fits && has_shape(v + i, term_rows, term_columns, 4);
    if (v[COLUMNS].len) fits = fits && are_indexes(v + COLUMNS, length, term_columns);
    else fits = fits && 0 <= skip && skip < width && width <= PY_SSIZE_T_MAX / 4 && (skip + length - 1) / width < term_columns;
    if (fits) {
        codes.data = v[CODES].buf, codes.table = v[TABLE].buf, codes.table_size = (int)entries;
        Scaling scaling = {v[SCALE].buf, v[ZERO].buf, v[BIAS].buf, v[COLUMNS].len ? v[COLUMNS].buf : NULL, width, skip};
        ALIGNED float values[RUN], results[RUN];
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t row = 0; row < height; row++) EACH_RUN(length) {
            Py_ssize_t first = ((const Py_ssize_t *)v[ROWS].buf)[row] * term_columns, start = row * length + at;
            loops->widen_codes(&codes, start, values, (int)count);
            loops->scale_run(values, results, (int)count, &scaling, first, at);
            loops->cast((char *)results, FLOAT32, (char *)v[OUT].buf + start * FORMATS[to].size, to, (int)count, &losses);
        }
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < COUNT; i++) PyBuffer_Release(v + i);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the buffers do not match the groups");
    return Py_BuildValue("LL", losses.overflows, losses.underflows);
}

static PyObject *decode_blocks(PyObject *module, PyObject *args) {
    Py_buffer blocks;
    Values out;
    const char *name;
    if (!PyArg_ParseTuple(args, "y*sw*O&", &blocks, &name, &out.view, to_format, &out.format)) return NULL;
    int type = 0;
    while (type < BLOCK_TYPE_COUNT && strcmp(name, BLOCK_TYPES[type].name)) type++;
    Py_ssize_t total = type < BLOCK_TYPE_COUNT ? blocks.len / BLOCK_TYPES[type].size : 0;
    int fits = total && has_shape(&blocks, total, BLOCK_TYPES[type].size, 1) &&
               has_shape(&out.view, total, BLOCK_TYPES[type].values, FORMATS[out.format].size);
    Losses losses = {0};
    if (fits) {
        Py_ssize_t size = BLOCK_TYPES[type].size, each = BLOCK_TYPES[type].values; /* which divides RUN */
        ALIGNED float values[RUN];
        Py_BEGIN_ALLOW_THREADS
        EACH_RUN(total * each) {
            loops->decode_blocks((const uint8_t *)blocks.buf + at / each * size, type, values, count / each);
            loops->cast((char *)values, FLOAT32, place(&out, at), out.format, (int)count, &losses);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&blocks);
    PyBuffer_Release(&out.view);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the buffers do not match %s blocks", name);
    return Py_BuildValue("LL", losses.overflows, losses.underflows);
}

/* Returns the largest magnitude among the values. The blocks are written only if that is finite. */
static PyObject *encode_q8_0(PyObject *module, PyObject *args) {
    Values source;
    Py_buffer blocks;
    if (!PyArg_ParseTuple(args, "y*O&w*", &source.view, to_format, &source.format, &blocks)) return NULL;
    Py_ssize_t size = BLOCK_TYPES[Q8_0].size, each = BLOCK_TYPES[Q8_0].values, total = blocks.len / size;
    int fits = has_shape(&blocks, total, size, 1) && has_shape(&source.view, total, each, FORMATS[source.format].size);
    int32_t largest = 0;
    if (fits) {
        ALIGNED float values[RUN];
        Py_BEGIN_ALLOW_THREADS
        EACH_RUN(total * each) {
            widen(&source, at, values, count);
            loops->encode_q8_0(values, (uint8_t *)blocks.buf + at / each * size, (int)(count / each), &largest);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&source.view);
    PyBuffer_Release(&blocks);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the buffers do not match Q8_0 blocks");
    return PyFloat_FromDouble(float_of((uint32_t)largest));
}

#include "change_calls.h"

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    const char *form = set_count == 1 ? "(s)" : set_count == 2 ? "(ss)" : "(sss)";
    return Py_BuildValue(form, sets[0].name, sets[1].name, sets[2].name);
}

static PyObject *use(PyObject *module, PyObject *name) {
    for (int i = 0; PyUnicode_Check(name) && i < set_count; i++)
        if (!PyUnicode_CompareWithASCIIString(name, sets[i].name)) {
            loops = sets[i].loops;
            Py_RETURN_NONE;
        }
    return PyErr_Format(PyExc_ValueError, "this processor has no %R", name);
}

static PyMethodDef methods[] = {
    {"cast", cast, METH_VARARGS, NULL},
    {"moments", moments, METH_VARARGS, NULL},
    {"distances", distances, METH_VARARGS, NULL},
    {"hash", hash, METH_VARARGS, NULL},
    {"add_up", add_up, METH_VARARGS, NULL},
    {"multiply", multiply, METH_VARARGS, NULL},
    {"copy_across", copy_across, METH_VARARGS, NULL},
    {"unpack", unpack, METH_VARARGS, NULL},
    {"scale", scale, METH_VARARGS, NULL},
    {"decode_blocks", decode_blocks, METH_VARARGS, NULL},
    {"encode_q8_0", encode_q8_0, METH_VARARGS, NULL},
    {"count_digits", count_digits, METH_VARARGS, NULL},
    {"find_magnitude", find_magnitude, METH_VARARGS, NULL},
    {"sum_magnitudes", sum_magnitudes, METH_VARARGS, NULL},
    {"sum_products", sum_products, METH_VARARGS, NULL},
    {"mix", mix, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"use", use, METH_O, NULL},
    {0},
};
static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* the loops run without the GIL in every build */
#endif
    {0},
};
static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__native(void) {
    for (int format = E4M3FN; format < FORMAT_COUNT; format++)
        for (uint32_t code = 0; code < 256; code++) BYTE_VALUES[format][code] = decode_byte(code, format);
#ifdef IS_X86
#define HAS __builtin_cpu_supports
    if (HAS("avx2")) { /* every processor that has it has F16C, which older compilers cannot ask for */
        sets[1].name = "avx2", sets[1].loops = &avx2_loops, set_count = 2;
        if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
            sets[2].name = "avx512", sets[2].loops = &avx512_loops, set_count = 3;
    }
#endif
    return PyModuleDef_Init(&definition);
}
