#include <Python.h>

#include "pool.h"

static PyObject *get_limit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(thread_limit);
}

static PyObject *set_limit(PyObject *Py_UNUSED(module), PyObject *count) {
    long limit = PyLong_AsLong(count);
    if (PyErr_Occurred()) return NULL;
    thread_limit = (int)limit;
    Py_RETURN_NONE;
}

static PyObject *spread_address(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromVoidPtr((void *)spread);
}

static PyObject *set_interrupt_check(PyObject *Py_UNUSED(module), PyObject *address) {
    is_interrupted = (bool (*)(void))PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"get_limit", get_limit, METH_NOARGS, NULL},
    {"set_limit", set_limit, METH_O, NULL},
    {"spread_address", spread_address, METH_NOARGS, NULL},
    {"set_interrupt_check", set_interrupt_check, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "smalti.threads._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    prepare_pool();
    return PyModule_Create(&definition);
}
