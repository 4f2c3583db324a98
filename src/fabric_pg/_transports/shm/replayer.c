#include "replayer.h"

#include "signature.h"

/* A call that takes longer goes on in Python, where the watchdog sees it. */
enum { UNSEEN_NANOSECONDS = 5 * 1000 * 1000 };
/* An asynchronous call holds its caller for as long as handing it to another thread would take. */
enum { HANDOVER_NANOSECONDS = 100 * 1000 };

/* Up to here, releasing the GIL and reading the clock would be much of the work. */
enum { SMALL_BYTES = 16 << 10 };

/* The first fields of a record. */
enum { SCRIPT, WRITTEN, RESULT, BYTES };

/* The members of Python's `Replay`, which `run` returns in place of a result. */
enum { MISS, UNFINISHED, MARKER_COUNT };

/* Holds nothing that could hold it, and so needs no part in the garbage collection. */
typedef struct {
    PyObject_HEAD
    /* Without one, it only reads signatures. */
    Link *link;
    Vocabulary vocabulary;
    PyObject *records, *resize, *unfinished, *blockers, *numbers, *entered, *key, *mark_written, *markers;
    /* The last record that was looked up, and its key. */
    PyObject *latest, *latest_key;
    unsigned long long calls, bytes;
    int64_t nanoseconds;
} Replayer;

static void free_replayer(Replayer *self) {
    PyObject *held[] = {self->records, self->resize, self->unfinished, self->blockers, self->numbers, self->entered,
                        self->key, self->mark_written, self->markers, self->latest, self->latest_key,
                        (PyObject *)self->link, (PyObject *)self->ob_base.ob_type};
    vocabulary_clear(&self->vocabulary);
    PyObject_Free(self);
    for (size_t index = 0; index < sizeof held / sizeof *held; index++) Py_XDECREF(held[index]);
}

static PyObject *new_replayer(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *link, *words, *records, *resize, *unfinished, *blockers, *numbers, *entered, *key, *mark_written, *markers;
    if (!PyArg_ParseTuple(args, "OO!O!OO!O!OO!OOO!", &link, &PyTuple_Type, &words, &PyDict_Type, &records, &resize,
                          &PyList_Type, &unfinished, &PySet_Type, &blockers, &numbers, &PyDict_Type, &entered, &key,
                          &mark_written, &PyTuple_Type, &markers))
        return NULL;
    if (link != Py_None && Py_TYPE(link) != link_type) return PyErr_Format(PyExc_TypeError, "`link` is no link.");
    if (!PyIter_Check(numbers)) return PyErr_Format(PyExc_TypeError, "`numbers` must be an iterator.");
    if (PyTuple_Size(markers) != MARKER_COUNT) return PyErr_Format(PyExc_ValueError, "`markers` must be a pair.");
    Replayer *self = (Replayer *)PyType_GenericAlloc(type, 0);
    if (self == NULL) return NULL;
    self->link = link == Py_None ? NULL : (Link *)Py_NewRef(link);
    self->resize = Py_NewRef(resize);
    self->records = Py_NewRef(records);
    self->unfinished = Py_NewRef(unfinished);
    self->blockers = Py_NewRef(blockers);
    self->numbers = Py_NewRef(numbers);
    self->entered = Py_NewRef(entered);
    self->key = Py_NewRef(key);
    self->mark_written = Py_NewRef(mark_written);
    self->markers = Py_NewRef(markers);
    if (!vocabulary_fill(&self->vocabulary, words)) Py_CLEAR(self);
    return (PyObject *)self;
}

static size_t size_at(PyObject *tuple, size_t index) {
    PyObject *item = PyTuple_GetItem(tuple, (Py_ssize_t)index);
    return item ? PyLong_AsSize_t(item) : 0;
}

/* What a signature cannot say: that no tensor lies where another is written. */
static bool are_apart(const Signature *signature, PyObject *written) {
    for (Py_ssize_t place = 0; place < Py_SIZE(written); place++) {
        const size_t output = size_at(written, (size_t)place);
        if (output >= signature->count) return false;
        const uintptr_t start = (uintptr_t)signature->addresses[output], end = start + signature->lengths[output];
        for (size_t other = 0; other < signature->count; other++) {
            const uintptr_t address = (uintptr_t)signature->addresses[other];
            if (other != output && address < end && start < address + signature->lengths[other]) return false;
        }
    }
    return true;
}

static bool mark_written(const Replayer *self, const Signature *signature, PyObject *written) {
    const Py_ssize_t count = Py_SIZE(written);
    if (count == 0) return true;
    PyObject *outputs = PyTuple_New(count);
    for (Py_ssize_t place = 0; outputs && place < count; place++)
        PyTuple_SetItem(outputs, place, Py_NewRef(signature->tensors[size_at(written, (size_t)place)]));
    PyObject *none = outputs ? PyObject_CallFunctionObjArgs(self->mark_written, outputs, NULL) : NULL;
    Py_XDECREF(outputs);
    Py_XDECREF(none);
    return none != NULL;
}

/* Returns NULL without an exception for a call that must be planned. */
static PyObject *replay(Replayer *self, const Signature *signature, PyObject *record, PyObject *arguments,
                        int64_t patience) {
    if (!PyTuple_Check(record) || Py_SIZE(record) <= BYTES) return NULL;
    Link *link = self->link;
    PyObject *capsule = PyTuple_GetItem(record, SCRIPT), *written = PyTuple_GetItem(record, WRITTEN);
    PyObject *place = PyTuple_GetItem(record, RESULT);
    PyObject *result = place == Py_None ? place : PyTuple_GetItem(arguments, PyLong_AsSsize_t(place));
    const size_t bytes = size_at(record, BYTES);
    const Prepared *prepared = open_prepared(link, capsule);
    if (PyErr_Occurred() || prepared->buffer_count > signature->count) return NULL;
    if (!PyTuple_CheckExact(written) || !are_apart(signature, written)) return NULL;

    /* torch may have let other threads run up to here. From here to the start, none can. */
    if (PySet_Size(self->blockers) || !link_is_free(link)) return NULL;
    PyObject *number = PyIter_Next(self->numbers);
    if (number == NULL) return NULL;
    memcpy(link->buffers, signature->addresses, prepared->buffer_count * sizeof *link->buffers);
    link_begin(link, capsule, prepared, PyLong_AsUnsignedLongLongMask(number));
    const bool is_small = bytes <= SMALL_BYTES && prepared->script.rounds == 1;
    if (is_small) exchange_publish(&link->exchange, &link->segment);

    /* While the data is on its way. */
    if (PyDict_SetItem(self->entered, self->key, number) == -1 || !mark_written(self, signature, written)) {
        Py_DECREF(number);
        return NULL;
    }
    self->calls++, self->bytes += bytes;
    Status status = is_small ? link_try(link) : PENDING;
    if (status == PENDING) {
        const int64_t start = now();
        status = link_poll(link, start + patience);
        self->nanoseconds += now() - start;
    }
    if (status != DONE) {
        PyObject *rest = Py_BuildValue("OOONk", record, number, result, signature_tensors(signature),
                                       PyThread_get_thread_ident());
        result = rest && PyList_Append(self->unfinished, rest) == 0 ? PyTuple_GetItem(self->markers, UNFINISHED) : NULL;
        Py_XDECREF(rest);
    }
    Py_DECREF(number);
    return Py_XNewRef(result);
}

static bool read_call(const Replayer *self, Signature *signature, PyObject *const *args, Py_ssize_t count) {
    if (count == 3) return signature_read(signature, &self->vocabulary, args);
    PyErr_SetString(PyExc_TypeError, "Give a planner, its arguments and a timeout.");
    return false;
}

/* Loops repeat their last call, and comparing a key takes less time than making and hashing one. */
static PyObject *find_record(Replayer *self, const Signature *signature) {
    PyObject *key = Py_XNewRef(self->latest_key), *record = Py_XNewRef(self->latest);
    const bool is_same = key && signature_has_key(signature, key);
    Py_XDECREF(key);
    if (is_same) return record;
    Py_XDECREF(record);
    if (PyErr_Occurred() || (key = signature_key(signature)) == NULL) return NULL;
    if ((record = Py_XNewRef(PyDict_GetItemWithError(self->records, key)))) {
        PyObject *former[] = {self->latest, self->latest_key};
        self->latest = Py_NewRef(record), self->latest_key = Py_NewRef(key);
        Py_XDECREF(former[0]);
        Py_XDECREF(former[1]);
    } else if (!PyErr_Occurred()) {
        record = PyObject_CallFunction(self->resize, "ON", key, signature_tensors(signature));
    }
    Py_DECREF(key);
    return record;
}

static PyObject *run_for(Replayer *self, PyObject *const *args, Py_ssize_t count, int64_t patience) {
    Signature signature;
    PyObject *result = NULL;
    if (self->link && read_call(self, &signature, args, count)) {
        PyObject *record = find_record(self, &signature);
        if (record) result = replay(self, &signature, record, args[1], patience);
        Py_XDECREF(record);
        signature_clear(&signature);
    }
    return result || PyErr_Occurred() ? result : Py_NewRef(PyTuple_GetItem(self->markers, MISS));
}

static PyObject *run(Replayer *self, PyObject *const *args, Py_ssize_t count) {
    return run_for(self, args, count, UNSEEN_NANOSECONDS);
}

static PyObject *start(Replayer *self, PyObject *const *args, Py_ssize_t count) {
    return run_for(self, args, count, HANDOVER_NANOSECONDS);
}

static PyObject *signature_of(Replayer *self, PyObject *const *args, Py_ssize_t count) {
    Signature signature;
    if (!read_call(self, &signature, args, count)) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyObject *pair = Py_BuildValue("NN", signature_key(&signature), signature_tensors(&signature));
    signature_clear(&signature);
    return pair;
}

static PyObject *totals(Replayer *self, PyObject *Py_UNUSED(nothing)) {
    return Py_BuildValue("KKd", self->calls, self->bytes, (double)self->nanoseconds / 1e9);
}

/* _native.pyi describes them. */
static PyMethodDef METHODS[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"start", (PyCFunction)(void (*)(void))start, METH_FASTCALL, NULL},
    {"signature_of", (PyCFunction)(void (*)(void))signature_of, METH_FASTCALL, NULL},
    {"totals", (PyCFunction)totals, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot SLOTS[] = {
    {Py_tp_new, new_replayer}, {Py_tp_dealloc, free_replayer}, {Py_tp_methods, METHODS}, {0, NULL}};

PyType_Spec REPLAYER_SPEC = {
    "fabric_pg._transports.shm._native.Replayer", sizeof(Replayer), 0, Py_TPFLAGS_DEFAULT, SLOTS,
};
