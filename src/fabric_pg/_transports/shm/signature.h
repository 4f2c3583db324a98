/* All that the validation of a call can depend on, read from its arguments. */
#pragma once

#include "link.h"

enum { IS_CPU, REQUIRES_GRAD, DTYPE, SHAPE, NBYTES, ITEMSIZE, FIELD_COUNT };
enum { IS_CONTIGUOUS, IS_NEG, DATA_PTR, STORAGE_OFFSET, UNTYPED_STORAGE, METHOD_COUNT };

/* Looked up once, which saves a third of the time. */
typedef struct {
    /* A tuple of the types to accept: that of a tensor, and then those of plain values. */
    PyObject *types, *tensor_type;
    /* No call has a signature unless each flag, a dict with a key and a value, holds, and each probe returns false. */
    PyObject *flags, *probes;
    /* The name of a storage's method. */
    PyObject *nbytes;
    PyObject *fields[FIELD_COUNT], *methods[METHOD_COUNT];
    descrgetfunc getters[FIELD_COUNT];
} Vocabulary;

typedef struct {
    /* A tuple that is equal for calls that differ only in their tensors' addresses and values. */
    PyObject *key;
    /* Owned, and in the order of the arguments. */
    size_t count;
    PyObject *tensors[MOST_BUFFERS];
    unsigned char *addresses[MOST_BUFFERS];
} Signature;

/* Starts from zeroed memory, and must be cleared even if it fails. */
bool vocabulary_fill(Vocabulary *vocabulary, PyObject *types, PyObject *flags, PyObject *probes);
void vocabulary_clear(Vocabulary *vocabulary);

/* `call` is a planner, the tuple of its arguments, and a timeout.
 *
 * Returns false for an argument of another type, and for a tensor that is not dense, is not on the CPU, lacks memory
 * or requires grad. An exception is then set only if it is one like `KeyboardInterrupt`. It does not see lazy
 * conjugation. */
bool signature_read(Signature *signature, const Vocabulary *vocabulary, PyObject *const call[3]);
/* A new tuple. */
PyObject *signature_tensors(const Signature *signature);
void signature_clear(Signature *signature);
