#include "link.h"

#include <string.h>

static const char CAPSULE[] = "fabric_pg script";
static const char *const PATTERNS[] = {"", "all_reduce", "reduce", "reduce_scatter"};

PyTypeObject *link_type;

static unsigned long generation;

void disown_links(void) { generation++; }

bool link_is_usable(const Link *link) { return !link->is_closed && link->generation == generation; }

bool link_is_free(const Link *link) { return link->status == DONE && !link->has_disagreed && link_is_usable(link); }

const Prepared *open_prepared(const Link *link, PyObject *capsule) {
    const Prepared *prepared = PyCapsule_GetPointer(capsule, CAPSULE);
    if (prepared == NULL || prepared->members == link->segment.size) return prepared;
    PyErr_SetString(PyExc_ValueError, "The script is for a group of another size.");
    return NULL;
}

void link_begin(Link *link, PyObject *capsule, const Prepared *prepared, uint64_t number) {
    link->prepared = Py_NewRef(capsule);
    link->status = PENDING;
    exchange_begin(&link->exchange, &prepared->script, link->buffers, number);
}

static void detach_if_due(Link *link) {
    if (link->is_closed && !link->visitors && link->segment.memory) segment_detach(&link->segment);
}

PyThreadState *link_enter(Link *link) {
    link->visitors++;
    return PyEval_SaveThread();
}

void link_exit(Link *link, PyThreadState *thread) {
    PyEval_RestoreThread(thread);
    link->visitors--;
    detach_if_due(link);
}

int64_t deadline_in(PyObject *number) {
    const double seconds = PyFloat_AsDouble(number);
    return now() + (int64_t)((seconds > 0 ? seconds < 1 ? seconds : 1 : 0) * 1e9);
}

static Status note_status(Link *link, Status status) {
    link->status = status;
    link->has_disagreed |= status == DISAGREED;
    if (status != PENDING) Py_CLEAR(link->prepared);
    return status;
}

Status link_try(Link *link) {
    if (!link_is_usable(link) || !segment_spin(&link->segment)) return PENDING;
    return note_status(link, exchange_advance(&link->exchange, &link->segment, 0));
}

Status link_poll(Link *link, int64_t deadline) {
    if (link->status != PENDING || link->is_polled) return link->status;
    if (!link_is_usable(link)) {
        link->segment.awaited = link->segment.rank;
        return PEER_GONE;
    }
    link->is_polled = true;
    PyThreadState *thread = link_enter(link);
    const Status status = exchange_advance(&link->exchange, &link->segment, deadline);
    link_exit(link, thread);
    link->is_polled = false;
    return note_status(link, status);
}

static PyObject *new_link(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int file;
    Py_ssize_t rank, size;
    if (!PyArg_ParseTuple(args, "inn", &file, &rank, &size)) return NULL;
    if (size < 2 || size > MOST_MEMBERS || rank < 0 || rank >= size)
        return PyErr_Format(PyExc_ValueError, "There is no member %zd of %zd in shared memory.", rank, size);
    Link *link = (Link *)PyType_GenericAlloc(type, 0);
    if (link == NULL) return NULL;
    link->generation = generation;
    if (segment_attach(&link->segment, file, (size_t)rank, (size_t)size)) return (PyObject *)link;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(link);
    return NULL;
}

static PyObject *leave(Link *link, PyObject *Py_UNUSED(nothing)) {
    if (link->segment.memory && link->generation == generation) segment_leave(&link->segment);
    return Py_NewRef(Py_None);
}

static PyObject *close_link(Link *link, PyObject *Py_UNUSED(nothing)) {
    PyObject *none = leave(link, NULL);
    link->is_closed = true;
    detach_if_due(link);
    return none;
}

static void free_link(Link *link) {
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)link);
    Py_DECREF(close_link(link, NULL));
    Py_XDECREF(link->prepared);
    PyObject_Free(link);
    Py_DECREF(type);
}

static PyObject *is_complete(Link *link, PyObject *Py_UNUSED(nothing)) {
    for (size_t member = 0; member < link->segment.size; member++)
        if (link->is_closed || !segment_is_attached(&link->segment, member)) return Py_NewRef(Py_False);
    return Py_NewRef(Py_True);
}

static PyObject *allow_spinning(Link *link, PyObject *Py_UNUSED(nothing)) {
    link->segment.may_spin = true;
    return Py_NewRef(Py_None);
}

static PyObject *awaited(Link *link, PyObject *Py_UNUSED(nothing)) { return PyLong_FromSize_t(link->segment.awaited); }

static void free_prepared(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, CAPSULE)); }

static bool read_pieces(Prepared *prepared, PyObject *list) {
    for (size_t index = 0; index < 2 * prepared->members; index++) {
        Py_ssize_t buffer, length;
        PyObject *pair = PyList_GetItem(list, (Py_ssize_t)index);
        if (pair == NULL || !PyArg_ParseTuple(pair, "nn", &buffer, &length)) return false;
        if (buffer < 0 || buffer >= MOST_BUFFERS || length < 0) {
            PyErr_SetString(PyExc_ValueError, "A piece is out of range.");
            return false;
        }
        prepared->pieces[index] = (Piece){length ? (size_t)buffer : 0, (size_t)length};
        if (length && (size_t)buffer >= prepared->buffer_count) prepared->buffer_count = (size_t)buffer + 1;
    }
    return true;
}

static bool choose_fold(Script *script, const char *kind, const char *op, const char *dtype) {
    for (Pattern pattern = ALL_REDUCE; pattern <= REDUCE_SCATTER; pattern++)
        if (!strcmp(kind, PATTERNS[pattern])) script->pattern = pattern;
    for (const Fold *fold = FOLDS; script->pattern != MOVE && !script->fold && fold->op; fold++)
        if (!strcmp(op, fold->op) && !strcmp(dtype, fold->dtype)) script->fold = fold;
    return script->pattern == MOVE || script->fold;
}

static PyObject *prepare(Link *link, PyObject *args) {
    const size_t size = link->segment.size;
    unsigned long long digest, balance;
    const char *kind, *op, *dtype;
    PyObject *pieces, *capsule = NULL;
    if (!PyArg_ParseTuple(args, "KKsssO!", &digest, &balance, &kind, &op, &dtype, &PyList_Type, &pieces)) return NULL;
    Prepared *prepared = PyMem_Malloc(sizeof(Prepared) + 2 * size * sizeof(Piece));
    if (prepared == NULL) return PyErr_NoMemory();
    *prepared = (Prepared){.members = size};
    Script *script = &prepared->script;
    *script = (Script){.digest = digest, .balance = balance, .sends = prepared->pieces};
    script->receives = prepared->pieces + size;
    if (read_pieces(prepared, pieces)) {
        if (choose_fold(script, kind, op, dtype) && script_complete(script, link->segment.rank, size))
            capsule = PyCapsule_New(prepared, CAPSULE, free_prepared);
        else
            PyErr_Format(PyExc_ValueError, "Shared memory cannot do this %s (%s of %s).", kind, op, dtype);
    }
    if (capsule == NULL) PyMem_Free(prepared);
    return capsule;
}

static PyObject *start(Link *link, PyObject *args) {
    PyObject *capsule, *addresses;
    unsigned long long number;
    if (!PyArg_ParseTuple(args, "OKO!", &capsule, &number, &PyList_Type, &addresses)) return NULL;
    const Prepared *prepared = open_prepared(link, capsule);
    if (prepared == NULL) return NULL;
    const bool has_ended = link->status == DONE || link->status == DISAGREED;
    if (!has_ended || (number && link->has_disagreed)) return Py_NewRef(Py_False);
    for (size_t index = 0; index < prepared->buffer_count; index++) {
        PyObject *address = PyList_GetItem(addresses, (Py_ssize_t)index);
        link->buffers[index] = address ? PyLong_AsVoidPtr(address) : NULL;
        if (PyErr_Occurred()) return NULL;
    }
    link_begin(link, capsule, prepared, number);
    return Py_NewRef(Py_True);
}

static PyObject *poll_link(Link *link, PyObject *argument) {
    const int64_t deadline = deadline_in(argument);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(link_poll(link, deadline));
}

/* _native.pyi describes them. */
static PyMethodDef METHODS[] = {
    {"is_complete", (PyCFunction)is_complete, METH_NOARGS, NULL},
    {"allow_spinning", (PyCFunction)allow_spinning, METH_NOARGS, NULL},
    {"prepare", (PyCFunction)prepare, METH_VARARGS, NULL},
    {"start", (PyCFunction)start, METH_VARARGS, NULL},
    {"poll", (PyCFunction)poll_link, METH_O, NULL},
    {"awaited", (PyCFunction)awaited, METH_NOARGS, NULL},
    {"leave", (PyCFunction)leave, METH_NOARGS, NULL},
    {"close", (PyCFunction)close_link, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot SLOTS[] = {{Py_tp_new, new_link}, {Py_tp_dealloc, free_link}, {Py_tp_methods, METHODS}, {0, NULL}};

PyType_Spec LINK_SPEC = {"fabric_pg._transports.shm._native.Link", sizeof(Link), 0, Py_TPFLAGS_DEFAULT, SLOTS};
