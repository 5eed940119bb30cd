/* The module itself. _native.pyi describes what it offers. */
#include "native.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

int fork_depth;

static void count_fork(void) { fork_depth++; }

static PyObject *combine(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long target, bytes;
    PyObject *list;
    int index, divisor;
    if (!PyArg_ParseTuple(arguments, "KO!Kii", &target, &PyList_Type, &list, &bytes, &index, &divisor)) return NULL;
    Py_ssize_t count = PyList_Size(list);
    if (count < 1 || count > MAX_RANKS) return PyErr_Format(PyExc_ValueError, "wrong number of sources");
    const char *sources[MAX_RANKS];
    for (int source = 0; source < count; source++) sources[source] = PyLong_AsVoidPtr(PyList_GetItem(list, source));
    Kernel *kernel = PyErr_Occurred() ? NULL : find_kernel(index);
    if (!kernel) return NULL;
    Py_BEGIN_ALLOW_THREADS
    kernel((char *)(uintptr_t)target, sources, (int)count, bytes, divisor);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *load_word(PyObject *Py_UNUSED(module), PyObject *address) {
    _Atomic int64_t *word = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(atomic_load(word));
}

static PyObject *store_word(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long address;
    long long value;
    if (!PyArg_ParseTuple(arguments, "KL", &address, &value)) return NULL;
    atomic_store((_Atomic int64_t *)(uintptr_t)address, value);
    atomic_thread_fence(memory_order_seq_cst);
    Py_RETURN_NONE;
}

static void exit_with_failure(void) {
    fflush(NULL);
    _exit(1);
}

static PyObject *fail_at_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    if (Py_AtExit(exit_with_failure)) exit_with_failure();
    Py_RETURN_NONE;
}

static int add(PyObject *module, const char *name, PyObject *value) {
    int failed = PyModule_AddObjectRef(module, name, value);
    Py_XDECREF(value);
    return failed;
}

static PyObject *kernel_indices(void) {
    PyObject *indices = PyDict_New();
    for (int index = 0; indices && index < kernel_count; index++) {
        PyObject *number = PyLong_FromLong(index);
        if (!number || PyDict_SetItemString(indices, kernels[index].name, number)) Py_CLEAR(indices);
        Py_XDECREF(number);
    }
    return indices;
}

static PyMethodDef functions[] = {
    {"combine", combine, METH_VARARGS, NULL},
    {"load_word", load_word, METH_O, NULL},
    {"store_word", store_word, METH_VARARGS, NULL},
    {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
    {"transfer", transfer, METH_VARARGS, NULL},
    {"segment_bytes", segment_bytes, METH_O, NULL},
    {"await_end", await_end, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "smalti.distributed._native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    pthread_atfork(NULL, NULL, count_fork);
    if (module && (add(module, "Segment", PyType_FromSpec(&segment_spec)) ||
                   add(module, "Outbox", PyType_FromSpec(&outbox_spec)) || add(module, "KERNELS", kernel_indices()) ||
                   add(module, "RELEASE_GUARD", PyLong_FromSize_t((uintptr_t)release_guard)) ||
                   add(module, "RUN_GUARDED", PyLong_FromSize_t((uintptr_t)run_guarded)) ||
                   PyModule_AddIntMacro(module, MAX_RANKS) || PyModule_AddIntMacro(module, SLOT_BYTES)))
        Py_CLEAR(module);
    return module;
}
