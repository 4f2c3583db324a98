/* A thread that needs no GIL, and ends a process in which a call holds the GIL while it waits for a stuck GPU. */
#include <Python.h>

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

/* Time is counted in ticks, so that a pause of the whole process counts as one. */
#define TICKS_PER_SECOND 20

static pthread_t watcher;
static atomic_bool is_on, is_probing;
static atomic_long ticks, patience, grace;
static atomic_int device = -1;
static int (*set_device)(int), (*synchronize)(void);
static int stack_signal;
static char message[1024];

static void *probe(void *Py_UNUSED(unused)) {
    if (set_device(device) == 0) synchronize();
    is_probing = false;
    return NULL;
}

static void start_probe(void) {
    pthread_t thread;
    if (device < 0 || atomic_exchange(&is_probing, true)) return;
    if (pthread_create(&thread, NULL, probe, NULL) == 0)
        pthread_detach(thread);
    else
        is_probing = false;
}

static void *watch(void *Py_UNUSED(unused)) {
    while (is_on) {
        usleep(1000000 / TICKS_PER_SECOND);
        long overdue = ++ticks - patience;
        if (overdue == 0) start_probe();
        if (overdue < grace) continue;
        if (is_probing) {
            if (write(STDERR_FILENO, message, strlen(message)) > 0) raise(stack_signal);
            _exit(1);
        }
        /* The GPU is fine, so whoever has the GIL is at work. */
        ticks = 0;
    }
    return NULL;
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long setter, waiter;
    const char *text;
    if (!PyArg_ParseTuple(arguments, "KKis", &setter, &waiter, &stack_signal, &text)) return NULL;
    set_device = (int (*)(int))(uintptr_t)setter;
    synchronize = (int (*)(void))(uintptr_t)waiter;
    snprintf(message, sizeof message, "%s", text);
    is_on = true;
    if ((errno = pthread_create(&watcher, NULL, watch, NULL)) == 0) Py_RETURN_NONE;
    is_on = false;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *feed(PyObject *Py_UNUSED(module), PyObject *arguments) {
    double patient_seconds, grace_seconds;
    if (!PyArg_ParseTuple(arguments, "dd", &patient_seconds, &grace_seconds)) return NULL;
    ticks = 0;
    patience = 1 + (long)(patient_seconds * TICKS_PER_SECOND);
    grace = 1 + (long)(grace_seconds * TICKS_PER_SECOND);
    Py_RETURN_NONE;
}

static PyObject *use_device(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int index;
    if (!PyArg_ParseTuple(arguments, "i", &index)) return NULL;
    device = index;
    Py_RETURN_NONE;
}

static PyObject *stop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    if (atomic_exchange(&is_on, false)) pthread_join(watcher, NULL);
    Py_RETURN_NONE;
}

static void forget_thread(void) { is_on = false; }

static PyMethodDef FUNCTIONS[] = {
    {"start", start, METH_VARARGS, NULL},
    {"feed", feed, METH_VARARGS, NULL},
    {"use_device", use_device, METH_VARARGS, NULL},
    {"stop", stop, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT,
    .m_name = "fabric_pg._process._deadman",
    .m_size = -1,
    .m_methods = FUNCTIONS,
};

PyMODINIT_FUNC PyInit__deadman(void) {
    return pthread_atfork(NULL, NULL, forget_thread) ? PyErr_NoMemory() : PyModule_Create(&MODULE);
}
