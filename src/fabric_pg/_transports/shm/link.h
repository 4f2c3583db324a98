/* Python's `Link`: one member's end of a segment, which runs one exchange at a time. All of it needs the GIL. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* In the headers of Python 3.12 and later, these take no reference, and so crash an older Python. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED

#include "exchange.h"

enum { MOST_BUFFERS = 2 * MOST_MEMBERS + 1 };

/* Behind the capsule that `Link.prepare` returns. */
typedef struct {
    Script script;
    size_t members, buffer_count;
    Piece pieces[];
} Prepared;

typedef struct {
    PyObject_HEAD
    Segment segment;
    Exchange exchange;
    /* The capsule of the exchange under way, or NULL. */
    PyObject *prepared;
    unsigned char *buffers[MOST_BUFFERS];
    /* Of the last exchange. PEER_GONE and CORRUPT are for good. */
    Status status;
    /* From then on, the members only compare their calls. */
    bool has_disagreed;
    bool is_polled;
    /* How many threads are inside the segment without the GIL. */
    size_t visitors;
    bool is_closed;
    unsigned long generation;
} Link;

extern PyType_Spec LINK_SPEC;
/* Set by the module. */
extern PyTypeObject *link_type;

/* Makes the links that the process has unusable. For the child of a fork, which shares their memory. */
void disown_links(void);

const Prepared *open_prepared(const Link *link, PyObject *capsule);
bool link_is_usable(const Link *link);
bool link_is_free(const Link *link);
/* Releases the GIL. The segment stays attached until `link_exit`. */
PyThreadState *link_enter(Link *link);
void link_exit(Link *link, PyThreadState *thread);
/* At most a second from now. It may set an exception. */
int64_t deadline_in(PyObject *seconds);
/* The link must be free, and `buffers` filled in. */
void link_begin(Link *link, PyObject *capsule, const Prepared *prepared, uint64_t number);
/* For an exchange of one step that has been published. It keeps the GIL, and is PENDING unless all are there. */
Status link_try(Link *link);
/* Releases the GIL. */
Status link_poll(Link *link, int64_t deadline);
