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

static PyObject *sum_magnitudes(PyObject *module, PyObject *args) {
    Values values, base;
    Term term;
    long long start;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "O&O&O&Lw*", to_values, &values, to_values, &base, to_term, &term, &start, &out))
        return NULL;
    Py_ssize_t length = change_length(&values, &base, &out, 2 * CHANGE_RUN, 8);
    ALIGNED float changes[CHANGE_RUN], kept[CHANGE_RUN];
    ALIGNED int64_t positions[CHANGE_RUN];
    ALIGNED double sums[2 * CHANGE_RUN] = {0};
    Py_BEGIN_ALLOW_THREADS
    EACH_CHANGE_RUN(length) {
        find_changes(&values, &base, at, changes, count);
        loops->count_from(start + at, positions, (int)count);
        loops->thin(changes, positions, &term, kept, (int)count);
        loops->add_magnitudes(changes, sums, (int)count);
        loops->add_magnitudes(kept, sums + CHANGE_RUN, (int)count);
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

/* `sources` is a list of values, each with its term. Without `places`, positions count up from `start`. */
static PyObject *mix(PyObject *module, PyObject *args) {
    PyObject *list;
    Values base, out = {.format = FLOAT32};
    Py_buffer places;
    long long start;
    int votes, normalizes;
    if (!PyArg_ParseTuple(args, "O!O&Ly*ppw*", &PyList_Type, &list, to_values, &base, &start, &places, &votes,
                          &normalizes, &out.view))
        return NULL;
    Py_ssize_t length = common_length(&base, &out), wanted = PyList_Size(list), held = 0;
    if (length >= 0 && places.len && !has_shape(&places, 1, length, 8)) {
        PyErr_SetString(PyExc_ValueError, "the positions do not match the values");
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
    ALIGNED int64_t positions[CHANGE_RUN];
    ALIGNED Tally tally;
    Py_BEGIN_ALLOW_THREADS
    EACH_CHANGE_RUN(length) {
        memset(&tally, 0, votes ? sizeof tally : sizeof tally.total);
        if (places.len) memcpy(positions, (char *)places.buf + 8 * at, 8 * (size_t)count);
        else loops->count_from(start + at, positions, (int)count);
        widen(&base, at, origin, count);
        for (Source *source = sources; source < sources + held; source++) {
            widen(&source->values, at, values, count);
            loops->add_term(values, origin, positions, &source->term, votes, &tally, (int)count);
        }
        loops->add_mixed(origin, &tally, votes, normalizes, (int)count);
        memcpy(place(&out, at), origin, 4 * (size_t)count);
    }
    Py_END_ALLOW_THREADS
    while (held) PyBuffer_Release(&sources[--held].values.view);
    PyMem_Free(sources);
    PyBuffer_Release(&base.view);
    PyBuffer_Release(&places);
    PyBuffer_Release(&out.view);
    return length < 0 ? NULL : Py_NewRef(Py_None);
}
