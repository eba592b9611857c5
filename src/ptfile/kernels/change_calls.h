/* The calls behind changes.py and sums.py. native.c includes this. An empty base stands for zeros. */

#define EACH_CHANGE_RUN(total) \
    for (Py_ssize_t at = 0, count; (count = Py_MIN(CHANGE_RUN, (total) - at)) > 0; at += CHANGE_RUN)

/* Converts a pair of a buffer and its type's name. It releases the buffer if a later argument is wrong. */
static int to_values(PyObject *pair, Values *values) {
    if (!pair) return PyBuffer_Release(&values->view), 1;
    return PyArg_Parse(pair, "(y*O&)", &values->view, to_format, &values->format) ? Py_CLEANUP_SUPPORTED : 0;
}

static int to_term(PyObject *fields, Term *t) {
    return PyArg_Parse(fields, "(ffILKI)", &t->weight, &t->scale, &t->threshold, &t->last, &t->key, &t->limit);
}

/* As `common_length`, and it also checks that `out` holds so many aligned items. */
static Py_ssize_t change_length(const Values *values, const Values *base, const Py_buffer *out, Py_ssize_t items,
                                Py_ssize_t size) {
    if (has_shape(out, 1, items, size) && is_aligned(out, (size_t)size))
        return common_length(values, base->view.len ? base : values);
    PyErr_SetString(PyExc_ValueError, "the buffer for the result does not fit");
    return -1;
}

static void find_changes(const Values *values, const Values *base, Py_ssize_t at, float *out, Py_ssize_t count) {
    static const char zeros[4 * CHANGE_RUN];
    const char *origin = base->view.len ? place(base, at) : zeros;
    int format = base->view.len ? base->format : values->format == BFLOAT16 ? BFLOAT16 : FLOAT32;
    loops->subtract(place(values, at), values->format, origin, format, out, (int)count);
}

static PyObject *count_digits(PyObject *module, PyObject *args) {
    Values values, base;
    Py_buffer counts;
    int shift;
    unsigned int prefix;
    if (!PyArg_ParseTuple(args, "O&O&iIw*", to_values, &values, to_values, &base, &shift, &prefix, &counts)) return NULL;
    Py_ssize_t length = change_length(&values, &base, &counts, 1 << 16, 4);
    ALIGNED float changes[CHANGE_RUN];
    Py_BEGIN_ALLOW_THREADS
    EACH_CHANGE_RUN(length) {
        find_changes(&values, &base, at, changes, count);
        loops->count_digits(changes, (int)count, shift, prefix, counts.buf);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values.view);
    PyBuffer_Release(&base.view);
    PyBuffer_Release(&counts);
    return length < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *find_magnitude(PyObject *module, PyObject *args) {
    Values values, base;
    Py_buffer out;
    int bits;
    if (!PyArg_ParseTuple(args, "O&O&iw*", to_values, &values, to_values, &base, &bits, &out)) return NULL;
    Py_ssize_t length = change_length(&values, &base, &out, values.view.len / FORMATS[values.format].size, 1);
    ALIGNED float changes[CHANGE_RUN];
    Py_BEGIN_ALLOW_THREADS
    EACH_CHANGE_RUN(length) {
        char *is_equal = (char *)out.buf + at;
        find_changes(&values, &base, at, changes, count);
        for (Py_ssize_t i = 0; i < count; i++) is_equal[i] = magnitude_of(changes[i]) == bits;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values.view);
    PyBuffer_Release(&base.view);
    PyBuffer_Release(&out);
    return length < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *sum_magnitudes(PyObject *module, PyObject *args) {
    Values values, base;
    Term term;
    long long start;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "O&O&O&Lw*", to_values, &values, to_values, &base, to_term, &term, &start, &out))
        return NULL;
    Py_ssize_t length = change_length(&values, &base, &out, 2 * CHANGE_RUN, 8);
    ALIGNED float changes[CHANGE_RUN];
    ALIGNED double sums[2 * CHANGE_RUN] = {0};
    Py_BEGIN_ALLOW_THREADS
    EACH_CHANGE_RUN(length) {
        find_changes(&values, &base, at, changes, count);
        loops->add_magnitudes(changes, term, start + at, sums, (int)count);
    }
    Py_END_ALLOW_THREADS
    if (length >= 0) memcpy(out.buf, sums, sizeof sums);
    PyBuffer_Release(&values.view);
    PyBuffer_Release(&base.view);
    PyBuffer_Release(&out);
    return length < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *sum_products(PyObject *module, PyObject *args) {
    Values first, second, base;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "O&O&O&w*", to_values, &first, to_values, &second, to_values, &base, &out)) return NULL;
    Py_ssize_t length = change_length(&first, &base, &out, 3 * CHANGE_RUN, 8);
    if (length >= 0) length = common_length(&first, &second);
    ALIGNED float a[CHANGE_RUN], b[CHANGE_RUN];
    ALIGNED double sums[3 * CHANGE_RUN] = {0};
    Py_BEGIN_ALLOW_THREADS
    EACH_CHANGE_RUN(length) {
        find_changes(&first, &base, at, a, count);
        find_changes(&second, &base, at, b, count);
        loops->add_products(a, b, sums, (int)count);
    }
    Py_END_ALLOW_THREADS
    if (length >= 0) memcpy(out.buf, sums, sizeof sums);
    PyBuffer_Release(&first.view);
    PyBuffer_Release(&second.view);
    PyBuffer_Release(&base.view);
    PyBuffer_Release(&out);
    return length < 0 ? NULL : Py_NewRef(Py_None);
}

typedef struct { Values values; Term term; } Source;
typedef struct { Source *items; Py_ssize_t count; } Sources;
typedef struct { Values out; Losses losses; int is_finite; } Sum;

static int to_weight(PyObject *number, Term *term) { return PyArg_Parse(number, "f", &term->weight); }

/* Converts a list of values, each with its term or weight. Returns their common length with `like`, or -1. */
static Py_ssize_t take_sources(PyObject *list, int (*convert)(PyObject *, Term *), const Values *like, Sources *sources) {
    Py_ssize_t wanted = PyList_Size(list), length = common_length(like, like);
    if (!(sources->items = PyMem_Calloc((size_t)wanted, sizeof(Source)))) return PyErr_NoMemory(), -1;
    while (length >= 0 && sources->count < wanted) {
        Source *next = sources->items + sources->count;
        PyObject *item = PyList_GetItem(list, sources->count);
        if (!item || !PyArg_Parse(item, "(O&O&)", to_values, &next->values, convert, &next->term)) return -1;
        sources->count++;
        length = common_length(&next->values, like);
    }
    return length;
}

/* Casts a run of results into their place, while they are in the cache. */
static void put_run(Sum *sum, Py_ssize_t at, const float *values, Py_ssize_t count) {
    Extent extent;
    loops->survey(values, (int)count, &extent);
    sum->is_finite &= extent.most < INFINITE && extent.least > rank_of(0x80000000 | INFINITE);
    loops->cast((const char *)values, FLOAT32, place(&sum->out, at), sum->out.format, (int)count, &sum->losses);
}

/* Releases the buffers, and returns the counts of `Sum` in sums.py unless there was an error. */
static PyObject *finish_sum(Sum *sum, Sources *sources, Py_ssize_t length) {
    while (sources->count) PyBuffer_Release(&sources->items[--sources->count].values.view);
    PyMem_Free(sources->items);
    PyBuffer_Release(&sum->out.view);
    if (length < 0) return NULL;
    return Py_BuildValue("LLN", sum->losses.overflows, sum->losses.underflows, PyBool_FromLong(sum->is_finite));
}

static PyObject *add_up(PyObject *module, PyObject *args) {
    PyObject *list;
    Sum sum = {.is_finite = 1};
    Sources sources = {0};
    if (!PyArg_ParseTuple(args, "O!w*O&", &PyList_Type, &list, &sum.out.view, to_format, &sum.out.format)) return NULL;
    Py_ssize_t length = take_sources(list, to_weight, &sum.out, &sources);
    ALIGNED float total[RUN] = {0};
    Py_BEGIN_ALLOW_THREADS
    EACH_RUN(length) {
        for (Py_ssize_t k = 0; k < sources.count; k++) {
            Source *source = sources.items + k;
            loops->accumulate(total, place(&source->values, at), source->values.format, (int)count, source->term.weight, !k);
        }
        put_run(&sum, at, total, count);
    }
    Py_END_ALLOW_THREADS
    return finish_sum(&sum, &sources, length);
}

/* The values are rows, and `starts` has each one's position. */
static PyObject *mix(PyObject *module, PyObject *args) {
    PyObject *list;
    Values base;
    Sum sum = {.is_finite = 1};
    Sources sources = {0};
    Py_buffer starts;
    Py_ssize_t width;
    int votes, normalizes;
    if (!PyArg_ParseTuple(args, "O!O&y*nppw*O&", &PyList_Type, &list, to_values, &base, &starts, &width, &votes,
                          &normalizes, &sum.out.view, to_format, &sum.out.format))
        return NULL;
    Py_ssize_t rows = starts.len / 8, length = common_length(&base, &sum.out);
    if (length >= 0) length = take_sources(list, to_term, &base, &sources);
    if (length >= 0 && !(is_aligned(&starts, 8) && has_shape(&base.view, rows, width, FORMATS[base.format].size))) {
        PyErr_SetString(PyExc_ValueError, "the rows do not match the values");
        length = -1;
    }
    ALIGNED float origin[CHANGE_RUN], values[CHANGE_RUN];
    ALIGNED Tally tally = {0};
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; length >= 0 && row < rows; row++) EACH_CHANGE_RUN(width) {
        int64_t start = ((const int64_t *)starts.buf)[row] + at;
        widen(&base, row * width + at, origin, count);
        for (Source *source = sources.items; source < sources.items + sources.count; source++) {
            widen(&source->values, row * width + at, values, count);
            loops->add_term(values, origin, source->term, votes, start, &tally, (int)count);
        }
        loops->add_mixed(origin, &tally, votes, normalizes, values, (int)count);
        put_run(&sum, row * width + at, values, count);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&base.view);
    PyBuffer_Release(&starts);
    return finish_sum(&sum, &sources, length);
}
