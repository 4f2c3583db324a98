/* All that the validation of a call can depend on, read from its arguments. */
#pragma once

#include "link.h"

typedef struct {
    /* A tuple that is equal for calls that differ only in their tensors' addresses and values. */
    PyObject *key;
    /* A list, in the order of the arguments. */
    PyObject *tensors;
    unsigned char *addresses[MOST_BUFFERS];
} Signature;

/* Once, before any is read. */
bool signature_set_up(void);

/* Takes a tuple of the types to accept: that of a tensor, and then those of plain values.
 *
 * Returns false for any other argument, and for a tensor that is not dense, is not on the CPU, or requires grad.
 * An exception is then set only if it is one like `KeyboardInterrupt`. */
bool signature_read(Signature *signature, PyObject *types, PyObject *plan, PyObject *arguments, PyObject *timeout);
void signature_clear(Signature *signature);
