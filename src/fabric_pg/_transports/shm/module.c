#include "replayer.h"

#include <pthread.h>

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "fabric_pg._transports.shm._native", .m_size = -1};

#define ADD_CONSTANT(module, name) (PyModule_AddIntConstant(module, #name, name) == 0)

static bool fill(PyObject *module) {
    /* Both live as long as the process. */
    PyObject *link = PyType_FromSpec(&LINK_SPEC), *replayer = link ? PyType_FromSpec(&REPLAYER_SPEC) : NULL;
    link_type = (PyTypeObject *)link;
    return replayer && PyModule_AddObjectRef(module, "Link", link) == 0 &&
           PyModule_AddObjectRef(module, "Replayer", replayer) == 0 && ADD_CONSTANT(module, MOST_MEMBERS) &&
           ADD_CONSTANT(module, REGION_BYTES) && ADD_CONSTANT(module, DONE) && ADD_CONSTANT(module, PENDING) &&
           ADD_CONSTANT(module, DISAGREED) && ADD_CONSTANT(module, PEER_GONE) && ADD_CONSTANT(module, CORRUPT);
}

PyMODINIT_FUNC PyInit__native(void) {
    if (pthread_atfork(NULL, NULL, disown_links)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&MODULE);
    if (module && !fill(module)) Py_CLEAR(module);
    return module;
}
