#include "signature.h"

static const char *const FIELDS[] = {"is_cpu", "requires_grad", "dtype", "shape", "nbytes", "itemsize"};
static const char *const METHODS[] = {"is_contiguous", "is_neg", "data_ptr", "storage_offset", "untyped_storage"};

static bool read_method(Method *method, PyObject *owner, const char *name) {
    if ((method->unbound = PyObject_GetAttrString((PyObject *)Py_TYPE(owner), name)) == NULL) return false;
    PyObject *bound = PyObject_GetAttrString(owner, name);
    if (bound && PyCFunction_Check(bound) && PyCFunction_GetSelf(bound) == owner) {
        method->function = PyCFunction_GetFunction(bound);
        method->convention = PyCFunction_GetFlags(bound);
    }
    Py_XDECREF(bound);
    return bound != NULL;
}

static PyObject *ask(const Vocabulary *vocabulary, PyObject *owner, int name) {
    const Method *method = &vocabulary->methods[name];
    if (method->convention == METH_NOARGS) return method->function(owner, NULL);
    if (method->convention == (METH_VARARGS | METH_KEYWORDS))
        return ((PyCFunctionWithKeywords)(void (*)(void))method->function)(owner, vocabulary->nothing, NULL);
    return PyObject_CallFunctionObjArgs(method->unbound, owner, NULL);
}

static PyObject *field(const Vocabulary *vocabulary, PyObject *tensor, int name) {
    return vocabulary->getters[name](vocabulary->fields[name], tensor, vocabulary->tensor_type);
}

static bool learn_tensor(Vocabulary *vocabulary, PyObject *tensor) {
    vocabulary->tensor_type = (PyObject *)Py_TYPE(tensor);
    for (int index = 0; index < FIELD_COUNT; index++) {
        PyObject *getter = vocabulary->fields[index] = PyObject_GetAttrString(vocabulary->tensor_type, FIELDS[index]);
        if (getter == NULL) return false;
        if ((vocabulary->getters[index] = (descrgetfunc)PyType_GetSlot(Py_TYPE(getter), Py_tp_descr_get)) == NULL) {
            PyErr_Format(PyExc_TypeError, "A tensor's `%s` is no property.", FIELDS[index]);
            return false;
        }
    }
    for (int index = 0; index < STORAGE_NBYTES; index++)
        if (!read_method(&vocabulary->methods[index], tensor, METHODS[index])) return false;
    PyObject *storage = ask(vocabulary, tensor, UNTYPED_STORAGE);
    if (storage == NULL) return false;
    vocabulary->storage_type = (PyObject *)Py_TYPE(storage);
    const bool is_read = read_method(&vocabulary->methods[STORAGE_NBYTES], storage, "nbytes");
    Py_DECREF(storage);
    return is_read;
}

bool vocabulary_fill(Vocabulary *vocabulary, PyObject *description) {
    PyObject *tensor, *types, *flags, *probes;
    vocabulary->description = Py_NewRef(description);
    if (!PyArg_ParseTuple(description, "OO!O!O!", &tensor, &PyTuple_Type, &types, &PyTuple_Type, &flags, &PyTuple_Type,
                          &probes))
        return false;
    if (Py_SIZE(types) > MOST_TYPES || Py_SIZE(flags) > MOST_FLAGS || Py_SIZE(probes) > MOST_PROBES) {
        PyErr_SetString(PyExc_ValueError, "There are too many types, flags or probes.");
        return false;
    }
    for (Py_ssize_t index = 0; index < Py_SIZE(types); index++)
        vocabulary->types[vocabulary->type_count++] = PyTuple_GetItem(types, index);
    for (Py_ssize_t index = 0; index < Py_SIZE(flags); index++, vocabulary->flag_count++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(flags, index), "O!OO", &PyDict_Type, &vocabulary->flags[index].dict,
                              &vocabulary->flags[index].key, &vocabulary->flags[index].value))
            return false;
    for (Py_ssize_t index = 0; index < Py_SIZE(probes); index++)
        vocabulary->probes[vocabulary->probe_count++] = PyTuple_GetItem(probes, index);
    return (vocabulary->nothing = PyTuple_New(0)) && learn_tensor(vocabulary, tensor);
}

void vocabulary_clear(Vocabulary *vocabulary) {
    Py_CLEAR(vocabulary->description);
    Py_CLEAR(vocabulary->nothing);
    for (int index = 0; index < METHOD_COUNT; index++) Py_CLEAR(vocabulary->methods[index].unbound);
    for (int index = 0; index < FIELD_COUNT; index++) Py_CLEAR(vocabulary->fields[index]);
}

/* Takes the reference. */
static bool is(PyObject *answer, PyObject *expected) {
    Py_XDECREF(answer);
    return answer == expected;
}

/* Takes the reference. */
static bool add(Signature *signature, PyObject *part) {
    if (part == NULL || signature->part_count == MOST_PARTS) {
        Py_XDECREF(part);
        return false;
    }
    signature->parts[signature->part_count++] = part;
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
static bool has_its_memory(const Vocabulary *words, PyObject *tensor, size_t address, size_t length) {
    size_t offset, item_size = 0, available;
    if (length == 0) return true;
    if (!read_size(ask(words, tensor, STORAGE_OFFSET), &offset)) return false;
    if (offset && !read_size(field(words, tensor, ITEMSIZE), &item_size)) return false;
    PyObject *storage = ask(words, tensor, UNTYPED_STORAGE);
    const bool is_read = storage && (PyObject *)Py_TYPE(storage) == words->storage_type &&
                         read_size(ask(words, storage, STORAGE_NBYTES), &available);
    Py_XDECREF(storage);
    return is_read && address != offset * item_size && offset * item_size + length <= available;
}

/* Of the odd tensors that pass the questions, a nested one has no shape, and the others have no address. */
static bool read_tensor(Signature *signature, const Vocabulary *words, PyObject *tensor) {
    const bool is_plain = (PyObject *)Py_TYPE(tensor) == words->tensor_type &&
                          is(field(words, tensor, IS_CPU), Py_True) &&
                          is(field(words, tensor, REQUIRES_GRAD), Py_False) &&
                          is(ask(words, tensor, IS_CONTIGUOUS), Py_True) && is(ask(words, tensor, IS_NEG), Py_False);
    if (!is_plain || signature->count == MOST_BUFFERS) return false;
    if (!add(signature, field(words, tensor, DTYPE)) || !add(signature, field(words, tensor, SHAPE))) return false;
    size_t address, length;
    if (!read_size(ask(words, tensor, DATA_PTR), &address) || !read_size(field(words, tensor, NBYTES), &length))
        return false;
    signature->addresses[signature->count] = (unsigned char *)address;
    signature->lengths[signature->count] = length;
    signature->tensors[signature->count++] = Py_NewRef(tensor);
    return has_its_memory(words, tensor, address, length);
}

static bool read_argument(Signature *signature, const Vocabulary *words, PyObject *argument) {
    PyObject *type = (PyObject *)Py_TYPE(argument);
    if (argument == Py_None) return add(signature, Py_NewRef(argument));
    if (type == words->tensor_type) return read_tensor(signature, words, argument);
    if (PyList_CheckExact(argument) || PyTuple_CheckExact(argument)) {
        PyObject *tensors = PySequence_Tuple(argument);
        bool is_read = tensors && add(signature, Py_NewRef(type));
        for (Py_ssize_t index = 0; is_read && index < Py_SIZE(tensors); index++)
            is_read = read_tensor(signature, words, PyTuple_GetItem(tensors, index));
        Py_XDECREF(tensors);
        return is_read && add(signature, Py_NewRef(Py_Ellipsis));
    }
    /* With its type, because 1 equals 1.0. */
    for (size_t index = 0; index < words->type_count; index++)
        if (type == words->types[index]) return add(signature, Py_NewRef(type)) && add(signature, Py_NewRef(argument));
    return false;
}

/* The flags' values are ones of which Python has a single object. */
static bool is_unobserved(const Vocabulary *words) {
    for (size_t index = 0; index < words->flag_count; index++)
        if (PyDict_GetItemWithError(words->flags[index].dict, words->flags[index].key) != words->flags[index].value)
            return false;
    for (size_t index = 0; index < words->probe_count; index++) {
        PyObject *answer = PyObject_CallNoArgs(words->probes[index]);
        const bool is_quiet = answer && (answer == Py_False || PyObject_Not(answer) == 1);
        Py_XDECREF(answer);
        if (!is_quiet) return false;
    }
    return true;
}

bool signature_read(Signature *signature, const Vocabulary *vocabulary, PyObject *const call[3]) {
    signature->part_count = signature->count = 0;
    bool is_read = PyTuple_CheckExact(call[1]) && is_unobserved(vocabulary) && add(signature, Py_NewRef(call[0]));
    for (Py_ssize_t index = 0; is_read && index < Py_SIZE(call[1]); index++)
        is_read = read_argument(signature, vocabulary, PyTuple_GetItem(call[1], index));
    if (is_read && read_argument(signature, vocabulary, call[2])) return true;
    /* The planner will meet the same fault, and has better words for it. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    signature_clear(signature);
    return false;
}

bool signature_has_key(const Signature *signature, PyObject *key) {
    if ((size_t)Py_SIZE(key) != signature->part_count) return false;
    for (size_t index = 0; index < signature->part_count; index++) {
        PyObject *own = signature->parts[index], *theirs = PyTuple_GetItem(key, (Py_ssize_t)index);
        if (own != theirs && (Py_TYPE(own) != Py_TYPE(theirs) || PyObject_RichCompareBool(own, theirs, Py_EQ) != 1))
            return false;
    }
    return true;
}

static PyObject *tuple_of(PyObject *const *items, size_t count) {
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t index = 0; tuple && index < count; index++)
        PyTuple_SetItem(tuple, (Py_ssize_t)index, Py_NewRef(items[index]));
    return tuple;
}

PyObject *signature_key(const Signature *signature) { return tuple_of(signature->parts, signature->part_count); }

PyObject *signature_tensors(const Signature *signature) { return tuple_of(signature->tensors, signature->count); }

static void release(PyObject **items, size_t *count) {
    while (*count) {
        PyObject *item = items[--*count];
        Py_DECREF(item);
    }
}

void signature_clear(Signature *signature) {
    release(signature->parts, &signature->part_count);
    release(signature->tensors, &signature->count);
}
