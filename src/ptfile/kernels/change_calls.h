/* The calls behind changes.py. native.c includes this. An empty base stands for zeros. */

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
    ALIGNED float origin[CHANGE_RUN];
    if (base->view.len) widen(base, at, origin, count);
    else memset(origin, 0, sizeof origin);
    widen(values, at, out, count);
    loops->subtract(out, origin, (int)count);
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

/* `sources` is a list of values, each with its term. The values are rows, and `starts` has each one's position. */
static PyObject *mix(PyObject *module, PyObject *args) {
    PyObject *list;
    Values base;
    Py_buffer starts, out;
    Py_ssize_t width;
    int votes, normalizes;
    if (!PyArg_ParseTuple(args, "O!O&y*nppw*", &PyList_Type, &list, to_values, &base, &starts, &width, &votes,
                          &normalizes, &out))
        return NULL;
    Py_ssize_t rows = starts.len / 8, wanted = PyList_Size(list), held = 0;
    Py_ssize_t length = change_length(&base, &base, &out, base.view.len / FORMATS[base.format].size, 4);
    if (length >= 0 && !(is_aligned(&starts, 8) && has_shape(&out, rows, width, 4))) {
        PyErr_SetString(PyExc_ValueError, "the rows do not match the values");
        length = -1;
    }
    Source *sources = PyMem_Calloc((size_t)wanted, sizeof(Source));
    if (!sources) PyErr_NoMemory(), length = -1;
    while (length >= 0 && held < wanted) {
        Source *next = sources + held;
        PyObject *item = PyList_GetItem(list, held);
        if (!item || !PyArg_Parse(item, "(O&O&)", to_values, &next->values, to_term, &next->term)) length = -1;
        else held++, length = common_length(&next->values, &base);
    }
    ALIGNED float origin[CHANGE_RUN], values[CHANGE_RUN];
    ALIGNED Tally tally = {0};
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; length >= 0 && row < rows; row++) EACH_CHANGE_RUN(width) {
        int64_t start = ((const int64_t *)starts.buf)[row] + at;
        widen(&base, row * width + at, origin, count);
        for (Source *source = sources; source < sources + held; source++) {
            widen(&source->values, row * width + at, values, count);
            loops->add_term(values, origin, source->term, votes, start, &tally, (int)count);
        }
        loops->add_mixed(origin, &tally, votes, normalizes, (float *)out.buf + row * width + at, (int)count);
    }
    Py_END_ALLOW_THREADS
    while (held) PyBuffer_Release(&sources[--held].values.view);
    PyMem_Free(sources);
    PyBuffer_Release(&base.view);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&out);
    return length < 0 ? NULL : Py_NewRef(Py_None);
}
