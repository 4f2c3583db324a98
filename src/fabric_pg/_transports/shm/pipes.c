#include "pipes.h"

#include <string.h>

/* A ring buffer in its reader's region. The counters never wrap. */
typedef struct {
    alignas(APART) _Atomic uint64_t written;
    alignas(APART) _Atomic uint64_t read;
    alignas(APART) unsigned char data[];
} Pipe;

/* Comes before each frame. */
typedef uint32_t Length;

typedef struct {
    PyObject_HEAD
    Link *link;
    size_t stride, capacity;
} Pipes;

/* One end of a pipe, for the length of one call. */
typedef struct {
    Pipe *pipe;
    size_t peer, capacity;
    /* This end's counter, and the bytes that are in the pipe. */
    uint64_t position, fill;
} End;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static Segment *segment_of(const Pipes *self) {
    if (link_is_usable(self->link)) return &self->link->segment;
    PyErr_SetString(PyExc_ConnectionError, "this rank has closed its shared memory");
    return NULL;
}

static bool read_member(const Pipes *self, PyObject *number, size_t *member) {
    *member = PyLong_AsSize_t(number);
    if (PyErr_Occurred() || segment_of(self) == NULL) return false;
    if (*member < self->link->segment.size && *member != self->link->segment.rank) return true;
    PyErr_Format(PyExc_ValueError, "There is no pipe to member %zu.", *member);
    return false;
}

static bool open_end(const Pipes *self, PyObject *peer, bool is_writer, End *end) {
    const Segment *segment = &self->link->segment;
    if (!read_member(self, peer, &end->peer)) return false;
    const size_t writer = is_writer ? segment->rank : end->peer, reader = is_writer ? end->peer : segment->rank;
    end->pipe = (Pipe *)(void *)(region_of(segment, reader)->pipes + (writer - (writer > reader)) * self->stride);
    end->capacity = self->capacity;
    const uint64_t written = atomic_load(&end->pipe->written), read = atomic_load(&end->pipe->read);
    end->position = is_writer ? written : read;
    if ((end->fill = written - read) <= end->capacity) return true;
    PyErr_SetString(PyExc_ConnectionError, "there is nonsense in the shared memory");
    return false;
}

static void copy_in(End *end, const void *source, size_t length) {
    const size_t start = end->position % end->capacity, first = least(length, end->capacity - start);
    memcpy(end->pipe->data + start, source, first);
    memcpy(end->pipe->data, (const unsigned char *)source + first, length - first);
    end->position += length;
}

static void copy_out(End *end, void *target, size_t length) {
    const size_t start = end->position % end->capacity, first = least(length, end->capacity - start);
    memcpy(target, end->pipe->data + start, first);
    memcpy((unsigned char *)target + first, end->pipe->data, length - first);
    end->position += length;
}

static void publish(const Pipes *self, const End *end) {
    atomic_store(&end->pipe->written, end->position);
    segment_ring(&self->link->segment, end->peer);
}

/* Nothing is written in parts of over a quarter of the pipe, so a writer that waits has left it over half full. */
static void release(const Pipes *self, const End *end) {
    atomic_store(&end->pipe->read, end->position);
    if (end->fill > end->capacity / 2) segment_ring(&self->link->segment, end->peer);
}

static size_t longest_part(const Pipes *self) { return self->capacity / 4; }

static bool has_arguments(Py_ssize_t count, Py_ssize_t expected) {
    if (count != expected) PyErr_Format(PyExc_TypeError, "Give %zd arguments.", expected);
    return count == expected;
}

static PyObject *put(Pipes *self, PyObject *const *args, Py_ssize_t count) {
    End end;
    char *frame;
    Py_ssize_t size;
    if (!has_arguments(count, 2) || PyBytes_AsStringAndSize(args[1], &frame, &size) == -1) return NULL;
    if (!open_end(self, args[0], true, &end)) return NULL;
    if (sizeof(Length) + (size_t)size > longest_part(self))
        return PyErr_Format(PyExc_ValueError, "The frame is too long.");
    const Length length = (Length)size;
    if (sizeof length + length > end.capacity - end.fill) return Py_NewRef(Py_False);
    copy_in(&end, &length, sizeof length);
    copy_in(&end, frame, length);
    publish(self, &end);
    return Py_NewRef(Py_True);
}

static PyObject *take(Pipes *self, PyObject *peer) {
    End end;
    Length length = 0;
    if (!open_end(self, peer, false, &end)) return NULL;
    if (end.fill == 0) return Py_NewRef(Py_None);
    copy_out(&end, &length, sizeof length);
    if (sizeof length + length > end.fill)
        return PyErr_Format(PyExc_ConnectionError, "there is nonsense in the shared memory");
    PyObject *frame = PyByteArray_FromStringAndSize(NULL, length);
    if (frame == NULL) return NULL;
    copy_out(&end, PyByteArray_AsString(frame), length);
    release(self, &end);
    return frame;
}

/* In parts, so that both ends copy at once. It stops after a pipe's worth, since it holds the GIL. */
static PyObject *stream(Pipes *self, PyObject *const *args, Py_ssize_t count, bool is_writer) {
    if (!has_arguments(count, 3)) return NULL;
    unsigned char *memory = PyLong_AsVoidPtr(args[1]);
    const size_t length = PyErr_Occurred() ? 0 : least(PyLong_AsSize_t(args[2]), self->capacity);
    size_t done = 0;
    for (End end; !PyErr_Occurred() && open_end(self, args[0], is_writer, &end);) {
        const size_t available = is_writer ? end.capacity - end.fill : end.fill;
        const size_t part = least(least(length - done, available), longest_part(self));
        /* Nobody else would wake the caller for the rest. */
        if (done == self->capacity) segment_ring(&self->link->segment, self->link->segment.rank);
        if (part == 0) return PyLong_FromSize_t(done);
        if (is_writer)
            copy_in(&end, memory + done, part), publish(self, &end);
        else
            copy_out(&end, memory + done, part), release(self, &end);
        done += part;
    }
    return NULL;
}

static PyObject *write_data(Pipes *self, PyObject *const *args, Py_ssize_t count) {
    return stream(self, args, count, true);
}

static PyObject *read_data(Pipes *self, PyObject *const *args, Py_ssize_t count) {
    return stream(self, args, count, false);
}

static PyObject *has_data(Pipes *self, PyObject *peer) {
    End end;
    if (open_end(self, peer, false, &end)) return PyBool_FromLong(end.fill > 0);
    /* The next `take` reports it. */
    PyErr_Clear();
    return Py_NewRef(Py_True);
}

static PyObject *is_gone(Pipes *self, PyObject *peer) {
    size_t member;
    return read_member(self, peer, &member) ? PyBool_FromLong(segment_has_lost(&self->link->segment, member)) : NULL;
}

static PyObject *rings(Pipes *self, PyObject *Py_UNUSED(nothing)) {
    const Segment *segment = &self->link->segment;
    if (!link_is_usable(self->link)) return PyLong_FromLong(0);
    return PyLong_FromUnsignedLong(atomic_load(&region_of(segment, segment->rank)->bell));
}

static PyObject *ring(Pipes *self, PyObject *Py_UNUSED(nothing)) {
    if (link_is_usable(self->link)) segment_ring(&self->link->segment, self->link->segment.rank);
    return Py_NewRef(Py_None);
}

static PyObject *await_ring(Pipes *self, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 2)) return NULL;
    const uint32_t seen = (uint32_t)PyLong_AsUnsignedLongMask(args[0]);
    const int64_t deadline = PyErr_Occurred() ? 0 : deadline_in(args[1]);
    if (PyErr_Occurred()) return NULL;
    if (link_is_usable(self->link)) {
        PyThreadState *thread = link_enter(self->link);
        segment_await_ring(&self->link->segment, seen, deadline);
        link_exit(self->link, thread);
    }
    return Py_NewRef(Py_None);
}

static PyObject *longest_frame(Pipes *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromSize_t(longest_part(self) - sizeof(Length));
}

static PyObject *new_pipes(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *link;
    Pipes *self = PyArg_ParseTuple(args, "O!", link_type, &link) ? (Pipes *)PyType_GenericAlloc(type, 0) : NULL;
    if (self == NULL) return NULL;
    self->link = (Link *)Py_NewRef(link);
    self->stride = PIPE_BYTES / (self->link->segment.size - 1) / APART * APART;
    self->capacity = self->stride - sizeof(Pipe);
    return (PyObject *)self;
}

static void free_pipes(Pipes *self) {
    PyObject *link = (PyObject *)self->link, *type = (PyObject *)Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(link);
    Py_DECREF(type);
}

/* _native.pyi describes them. */
static PyMethodDef METHODS[] = {
    {"longest_frame", (PyCFunction)longest_frame, METH_NOARGS, NULL},
    {"put", (PyCFunction)(void (*)(void))put, METH_FASTCALL, NULL},
    {"take", (PyCFunction)take, METH_O, NULL},
    {"write", (PyCFunction)(void (*)(void))write_data, METH_FASTCALL, NULL},
    {"read", (PyCFunction)(void (*)(void))read_data, METH_FASTCALL, NULL},
    {"has_data", (PyCFunction)has_data, METH_O, NULL},
    {"is_gone", (PyCFunction)is_gone, METH_O, NULL},
    {"rings", (PyCFunction)rings, METH_NOARGS, NULL},
    {"ring", (PyCFunction)ring, METH_NOARGS, NULL},
    {"await_ring", (PyCFunction)(void (*)(void))await_ring, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot SLOTS[] = {{Py_tp_new, new_pipes}, {Py_tp_dealloc, free_pipes}, {Py_tp_methods, METHODS}, {0, NULL}};

PyType_Spec PIPES_SPEC = {"fabric_pg._transports.shm._native.Pipes", sizeof(Pipes), 0, Py_TPFLAGS_DEFAULT, SLOTS};
