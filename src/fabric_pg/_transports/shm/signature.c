#include "signature.h"

static const char *const FIELDS[] = {"is_cpu", "requires_grad", "dtype", "shape", "nbytes", "itemsize"};
static const char *const METHODS[] = {"is_contiguous", "is_neg", "data_ptr", "storage_offset", "untyped_storage"};

bool vocabulary_fill(Vocabulary *vocabulary, PyObject *types, PyObject *flags, PyObject *probes) {
    vocabulary->types = Py_NewRef(types);
    vocabulary->flags = Py_NewRef(flags);
    vocabulary->probes = Py_NewRef(probes);
    PyObject *tensor = vocabulary->tensor_type = PyTuple_GetItem(types, 0);
    if (tensor == NULL || (vocabulary->nbytes = PyUnicode_InternFromString("nbytes")) == NULL) return false;
    for (int index = 0; index < METHOD_COUNT; index++)
        if ((vocabulary->methods[index] = PyObject_GetAttrString(tensor, METHODS[index])) == NULL) return false;
    for (int index = 0; index < FIELD_COUNT; index++) {
        PyObject *field = vocabulary->fields[index] = PyObject_GetAttrString(tensor, FIELDS[index]);
        if (field == NULL) return false;
        if ((vocabulary->getters[index] = (descrgetfunc)PyType_GetSlot(Py_TYPE(field), Py_tp_descr_get)) == NULL) {
            PyErr_Format(PyExc_TypeError, "A tensor's `%s` is no property.", FIELDS[index]);
            return false;
        }
    }
    return true;
}

void vocabulary_clear(Vocabulary *vocabulary) {
    Py_CLEAR(vocabulary->types);
    Py_CLEAR(vocabulary->flags);
    Py_CLEAR(vocabulary->probes);
    Py_CLEAR(vocabulary->nbytes);
    for (int index = 0; index < METHOD_COUNT; index++) Py_CLEAR(vocabulary->methods[index]);
    for (int index = 0; index < FIELD_COUNT; index++) Py_CLEAR(vocabulary->fields[index]);
}

typedef struct {
    Signature *signature;
    const Vocabulary *vocabulary;
    size_t parts;
    /* Owned. Two for each tensor, and for each of the few other arguments. */
    PyObject *key[2 * MOST_BUFFERS + 32];
} Reader;

static PyObject *field(const Vocabulary *vocabulary, PyObject *tensor, int name) {
    return vocabulary->getters[name](vocabulary->fields[name], tensor, vocabulary->tensor_type);
}

static PyObject *ask(const Vocabulary *vocabulary, PyObject *tensor, int name) {
    return PyObject_CallFunctionObjArgs(vocabulary->methods[name], tensor, NULL);
}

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

/* Takes the reference. */
static bool read_size(PyObject *number, size_t *size) {
    if (number == NULL) return false;
    *size = PyLong_AsSize_t(number);
    Py_DECREF(number);
    return *size != (size_t)-1;
}

/* A storage can be freed or shrunk under its tensors, as FSDP does. That of autograd's zeros has no address. */
static bool has_its_memory(const Vocabulary *words, PyObject *tensor, uintptr_t address) {
    size_t length, offset, item_size = 0, available;
    if (!read_size(field(words, tensor, NBYTES), &length) || !read_size(ask(words, tensor, STORAGE_OFFSET), &offset))
        return false;
    if (length == 0) return true;
    if (offset && !read_size(field(words, tensor, ITEMSIZE), &item_size)) return false;
    PyObject *storage = ask(words, tensor, UNTYPED_STORAGE);
    const bool is_read = storage && read_size(PyObject_CallMethodObjArgs(storage, words->nbytes, NULL), &available);
    Py_XDECREF(storage);
    return is_read && address != offset * item_size && offset * item_size + length <= available;
}

/* Of the odd tensors that pass the questions, a nested one has no shape, and the others have no address. */
static bool read_tensor(Reader *reader, PyObject *tensor) {
    const Vocabulary *words = reader->vocabulary;
    Signature *signature = reader->signature;
    const bool is_plain = (PyObject *)Py_TYPE(tensor) == words->tensor_type &&
                          is(field(words, tensor, IS_CPU), Py_True) &&
                          is(field(words, tensor, REQUIRES_GRAD), Py_False) &&
                          is(ask(words, tensor, IS_CONTIGUOUS), Py_True) && is(ask(words, tensor, IS_NEG), Py_False);
    if (!is_plain || signature->count == MOST_BUFFERS) return false;
    if (!add(reader, field(words, tensor, DTYPE)) || !add(reader, field(words, tensor, SHAPE))) return false;
    PyObject *number = ask(words, tensor, DATA_PTR);
    if (number == NULL) return false;
    void *address = signature->addresses[signature->count] = PyLong_AsVoidPtr(number);
    Py_DECREF(number);
    signature->tensors[signature->count++] = Py_NewRef(tensor);
    return !PyErr_Occurred() && has_its_memory(words, tensor, (uintptr_t)address);
}

static bool read_argument(Reader *reader, PyObject *argument) {
    PyObject *type = (PyObject *)Py_TYPE(argument), *types = reader->vocabulary->types;
    if (argument == Py_None) return add(reader, Py_NewRef(argument));
    if (type == reader->vocabulary->tensor_type) return read_tensor(reader, argument);
    if (PyList_CheckExact(argument) || PyTuple_CheckExact(argument)) {
        PyObject *tensors = PySequence_Tuple(argument);
        bool is_read = tensors && add(reader, Py_NewRef(type));
        for (Py_ssize_t index = 0; is_read && index < Py_SIZE(tensors); index++)
            is_read = read_tensor(reader, PyTuple_GetItem(tensors, index));
        Py_XDECREF(tensors);
        return is_read && add(reader, Py_NewRef(Py_Ellipsis));
    }
    /* With its type, because 1 equals 1.0. */
    for (Py_ssize_t index = 1; index < Py_SIZE(types); index++)
        if (type == PyTuple_GetItem(types, index))
            return add(reader, Py_NewRef(type)) && add(reader, Py_NewRef(argument));
    return false;
}

/* The values are ones of which Python has a single object. */
static bool is_unobserved(const Vocabulary *vocabulary) {
    for (Py_ssize_t index = 0; index < Py_SIZE(vocabulary->flags); index++) {
        PyObject *flag = PyTuple_GetItem(vocabulary->flags, index), *expected = PyTuple_GetItem(flag, 2);
        if (!expected || PyDict_GetItem(PyTuple_GetItem(flag, 0), PyTuple_GetItem(flag, 1)) != expected) return false;
    }
    for (Py_ssize_t index = 0; index < Py_SIZE(vocabulary->probes); index++) {
        PyObject *answer = PyObject_CallNoArgs(PyTuple_GetItem(vocabulary->probes, index));
        const bool is_quiet = answer && PyObject_Not(answer) == 1;
        Py_XDECREF(answer);
        if (!is_quiet) return false;
    }
    return true;
}

bool signature_read(Signature *signature, const Vocabulary *vocabulary, PyObject *const call[3]) {
    Reader reader;
    reader.signature = signature, reader.vocabulary = vocabulary, reader.parts = 0;
    signature->key = NULL, signature->count = 0;
    bool is_read = PyTuple_CheckExact(call[1]) && is_unobserved(vocabulary) && add(&reader, Py_NewRef(call[0]));
    for (Py_ssize_t index = 0; is_read && index < Py_SIZE(call[1]); index++)
        is_read = read_argument(&reader, PyTuple_GetItem(call[1], index));
    if (is_read && read_argument(&reader, call[2])) signature->key = PyTuple_New((Py_ssize_t)reader.parts);
    for (size_t part = 0; part < reader.parts; part++) {
        if (signature->key)
            PyTuple_SetItem(signature->key, (Py_ssize_t)part, reader.key[part]);
        else
            Py_DECREF(reader.key[part]);
    }
    if (signature->key) return true;
    /* The planner will meet the same fault, and has better words for it. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    signature_clear(signature);
    return false;
}

PyObject *signature_tensors(const Signature *signature) {
    PyObject *tuple = PyTuple_New((Py_ssize_t)signature->count);
    for (size_t index = 0; tuple && index < signature->count; index++)
        PyTuple_SetItem(tuple, (Py_ssize_t)index, Py_NewRef(signature->tensors[index]));
    return tuple;
}

void signature_clear(Signature *signature) {
    Py_CLEAR(signature->key);
    while (signature->count) {
        PyObject *tensor = signature->tensors[--signature->count];
        Py_DECREF(tensor);
    }
}
