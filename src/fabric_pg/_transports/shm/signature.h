/* All that the validation of a call can depend on, read from its arguments. */
#pragma once

#include "link.h"

enum { IS_CPU, REQUIRES_GRAD, DTYPE, SHAPE, NBYTES, ITEMSIZE, FIELD_COUNT };
enum { IS_CONTIGUOUS, IS_NEG, DATA_PTR, STORAGE_OFFSET, UNTYPED_STORAGE, STORAGE_NBYTES, METHOD_COUNT };
enum { MOST_TYPES = 8, MOST_FLAGS = 4, MOST_PROBES = 4 };

/* A method that needs no argument. Calling a native one as Python does would double its time. */
typedef struct {
    PyObject *unbound;
    /* Its calling convention is 0 unless it is native. */
    PyCFunction function;
    int convention;
} Method;

/* Looked up once. */
typedef struct {
    /* Keeps alive what the other fields borrow. */
    PyObject *description, *nothing;
    /* The types to accept: that of a tensor and of its storage, and those of plain values. */
    PyObject *tensor_type, *storage_type, *types[MOST_TYPES];
    /* No call has a signature unless each flag has its value in its dict, and each probe returns something false. */
    struct {
        PyObject *dict, *key, *value;
    } flags[MOST_FLAGS];
    PyObject *probes[MOST_PROBES];
    size_t type_count, flag_count, probe_count;
    PyObject *fields[FIELD_COUNT];
    descrgetfunc getters[FIELD_COUNT];
    Method methods[METHOD_COUNT];
} Vocabulary;

/* Two for each tensor, and for each of the few other arguments. */
enum { MOST_PARTS = 2 * MOST_BUFFERS + 32 };

typedef struct {
    /* Owned. They are equal for calls that differ only in their tensors' addresses and values. */
    size_t part_count;
    PyObject *parts[MOST_PARTS];
    /* Owned, and in the order of the arguments. */
    size_t count;
    PyObject *tensors[MOST_BUFFERS];
    unsigned char *addresses[MOST_BUFFERS];
    size_t lengths[MOST_BUFFERS];
} Signature;

/* `description` has a tensor, the plain types, the flags and the probes. Clear it even if this fails. */
bool vocabulary_fill(Vocabulary *vocabulary, PyObject *description);
void vocabulary_clear(Vocabulary *vocabulary);

/* `call` is a planner, the tuple of its arguments, and a timeout.
 *
 * Returns false for an argument of another type, and for a tensor that is not dense, is not on the CPU, lacks memory
 * or requires grad. An exception is then set only if it is one like `KeyboardInterrupt`. It does not see lazy
 * conjugation. */
bool signature_read(Signature *signature, const Vocabulary *vocabulary, PyObject *const call[3]);
/* Whether `key` has the same parts. It may set an exception. */
bool signature_has_key(const Signature *signature, PyObject *key);
/* New tuples. */
PyObject *signature_key(const Signature *signature);
PyObject *signature_tensors(const Signature *signature);
void signature_clear(Signature *signature);
