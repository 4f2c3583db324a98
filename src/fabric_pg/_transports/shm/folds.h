/* Reducing the members' arrays element by element. */
#pragma once

#include <stddef.h>

/* Folds two or more arrays in their order. `out` is one of them, or overlaps none. */
typedef void (*FoldFunction)(void *out, const void *const *in, size_t members, size_t count);

typedef struct {
    const char *op;
    const char *dtype;
    size_t width;
    FoldFunction function;
} Fold;

/* Ends with an entry whose `op` is NULL. */
extern const Fold FOLDS[];

/* The same bits on every member, whatever rounding mode or treatment of denormals its thread has set. */
void fold_bytes(const Fold *fold, void *out, const void *const *in, size_t members, size_t length);
