#include "signature.h"

enum { IS_CPU, REQUIRES_GRAD, IS_CONTIGUOUS, IS_NEG, IS_CONJ, DTYPE, SHAPE, DATA_PTR, NAME_COUNT };

static const char *const TEXTS[] = {
    "is_cpu", "requires_grad", "is_contiguous", "is_neg", "is_conj", "dtype", "shape", "data_ptr",
};
static PyObject *names[NAME_COUNT];

bool signature_set_up(void) {
    for (int name = 0; name < NAME_COUNT; name++)
        if ((names[name] = PyUnicode_InternFromString(TEXTS[name])) == NULL) return false;
    return true;
}

typedef struct {
    Signature *signature;
    PyObject *types;
    size_t tensors, parts;
    /* Owned. Two for each tensor, and for each of the few other arguments. */
    PyObject *key[2 * MOST_BUFFERS + 32];
} Reader;

static PyObject *field(PyObject *tensor, int name) { return PyObject_GetAttr(tensor, names[name]); }

static PyObject *call(PyObject *tensor, int name) { return PyObject_CallMethodObjArgs(tensor, names[name], NULL); }

/* Takes the reference. */
static bool is(PyObject *answer, PyObject *expected) {
    Py_XDECREF(answer);
    return answer == expected;
}

/* Takes the reference. */
static bool add(Reader *reader, PyObject *part) {
    if (part == NULL || reader->parts == sizeof reader->key / sizeof *reader->key) {
        Py_XDECREF(part);
        return false;
    }
    reader->key[reader->parts++] = part;
    return true;
}

/* Of the odd tensors that pass the questions, a nested one has no shape, and the others have no address. */
static bool read_tensor(Reader *reader, PyObject *tensor) {
    const bool is_plain = (PyObject *)Py_TYPE(tensor) == PyTuple_GetItem(reader->types, 0) &&
                          is(field(tensor, IS_CPU), Py_True) && is(field(tensor, REQUIRES_GRAD), Py_False) &&
                          is(call(tensor, IS_CONTIGUOUS), Py_True) && is(call(tensor, IS_NEG), Py_False) &&
                          is(call(tensor, IS_CONJ), Py_False);
    if (!is_plain || reader->tensors == MOST_BUFFERS) return false;
    if (!add(reader, field(tensor, DTYPE)) || !add(reader, field(tensor, SHAPE))) return false;
    PyObject *address = call(tensor, DATA_PTR);
    if (address == NULL) return false;
    reader->signature->addresses[reader->tensors++] = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    return !PyErr_Occurred() && PyList_Append(reader->signature->tensors, tensor) == 0;
}

static bool read_argument(Reader *reader, PyObject *argument) {
    PyObject *type = (PyObject *)Py_TYPE(argument);
    if (argument == Py_None) return add(reader, Py_NewRef(argument));
    if (type == PyTuple_GetItem(reader->types, 0)) return read_tensor(reader, argument);
    if (PyList_CheckExact(argument) || PyTuple_CheckExact(argument)) {
        PyObject *tensors = PySequence_Tuple(argument);
        bool is_read = tensors && add(reader, Py_NewRef(type));
        for (Py_ssize_t index = 0; is_read && index < PyTuple_Size(tensors); index++)
            is_read = read_tensor(reader, PyTuple_GetItem(tensors, index));
        Py_XDECREF(tensors);
        return is_read && add(reader, Py_NewRef(Py_Ellipsis));
    }
    /* With its type, because 1 equals 1.0. */
    for (Py_ssize_t index = 1; index < PyTuple_Size(reader->types); index++)
        if (type == PyTuple_GetItem(reader->types, index))
            return add(reader, Py_NewRef(type)) && add(reader, Py_NewRef(argument));
    return false;
}

bool signature_read(Signature *signature, PyObject *types, PyObject *plan, PyObject *arguments, PyObject *timeout) {
    Reader reader;
    reader.signature = signature, reader.types = types, reader.tensors = reader.parts = 0;
    signature->key = NULL;
    signature->tensors = PyList_New(0);
    bool is_read = signature->tensors && PyTuple_Check(arguments) && add(&reader, Py_NewRef(plan));
    for (Py_ssize_t index = 0; is_read && index < PyTuple_Size(arguments); index++)
        is_read = read_argument(&reader, PyTuple_GetItem(arguments, index));
    if (is_read && read_argument(&reader, timeout)) signature->key = PyTuple_New((Py_ssize_t)reader.parts);
    for (size_t part = 0; part < reader.parts; part++) {
        if (signature->key)
            PyTuple_SetItem(signature->key, (Py_ssize_t)part, reader.key[part]);
        else
            Py_DECREF(reader.key[part]);
    }
    if (signature->key) return true;
    signature_clear(signature);
    /* The plan will meet the same fault, and has better words for it. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return false;
}

void signature_clear(Signature *signature) {
    Py_CLEAR(signature->key);
    Py_CLEAR(signature->tensors);
}
