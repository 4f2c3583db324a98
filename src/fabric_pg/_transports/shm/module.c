#include "pipes.h"
#include "replayer.h"

#include <pthread.h>

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "fabric_pg._transports.shm._native", .m_size = -1};

#define ADD_CONSTANT(module, name) (PyModule_AddIntConstant(module, #name, name) == 0)

/* The type lives as long as the process. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static bool fill(PyObject *module) {
    return (link_type = add_type(module, &LINK_SPEC)) && add_type(module, &REPLAYER_SPEC) &&
           add_type(module, &PIPES_SPEC) &&
           ADD_CONSTANT(module, REGION_BYTES) && ADD_CONSTANT(module, DONE) && ADD_CONSTANT(module, PENDING) &&
           ADD_CONSTANT(module, DISAGREED) && ADD_CONSTANT(module, PEER_GONE) && ADD_CONSTANT(module, CORRUPT);
}

PyMODINIT_FUNC PyInit__native(void) {
    if (pthread_atfork(NULL, NULL, disown_links)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&MODULE);
    if (module && !fill(module)) Py_CLEAR(module);
    return module;
}
