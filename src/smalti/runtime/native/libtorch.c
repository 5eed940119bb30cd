/* Three questions that every launch asks of PyTorch, put to functions that its libraries export. Its Python bindings
 * take longer over them than the launcher takes over everything else. None of these functions throws.
 * frameworks/libtorch.py finds the addresses. */
#include "tensors.h"

enum { KEYS = 4 };

static struct {
    PyTypeObject *type;
    Py_ssize_t offset; /* of a tensor object's at::Tensor, which is one pointer to its TensorImpl */
    bool (*is_negated)(void *const *tensor);
    bool (*needs_gradient)(const void *implementation);
    bool (*is_key_included)(uint16_t key);
    uint16_t keys[KEYS];
} torch;

static void *const *payload(PyObject *object) {
    if (PyObject_TypeCheck(object, torch.type)) return (void *const *)((char *)object + torch.offset);
    return PyErr_Format(PyExc_TypeError, "expected a torch.Tensor"), NULL;
}

static PyObject *is_intercepted(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing)) {
    bool included = false;
    for (int i = 0; i < KEYS; i++) included |= torch.is_key_included(torch.keys[i]);
    return PyBool_FromLong(included);
}

static PyObject *is_negated(PyObject *Py_UNUSED(self), PyObject *object) {
    void *const *tensor = payload(object);
    return tensor ? PyBool_FromLong(torch.is_negated(tensor)) : NULL;
}

static PyObject *needs_gradient(PyObject *Py_UNUSED(self), PyObject *object) {
    void *const *tensor = payload(object);
    return tensor ? PyBool_FromLong(torch.needs_gradient(*tensor)) : NULL;
}

PyObject *bind_libtorch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static PyMethodDef questions[] = {
        {"is_intercepted", is_intercepted, METH_NOARGS, NULL},
        {"is_negated", is_negated, METH_O, NULL},
        {"needs_gradient", needs_gradient, METH_O, NULL},
    };
    unsigned long long addresses[3];
    uint16_t *keys = torch.keys;
    if (!PyArg_ParseTuple(arguments, "O!n(KKK)(HHHH)", &PyType_Type, &torch.type, &torch.offset, &addresses[0],
                          &addresses[1], &addresses[2], &keys[0], &keys[1], &keys[2], &keys[3]))
        return NULL;
    Py_INCREF((PyObject *)torch.type);
    torch.is_key_included = (bool (*)(uint16_t))addresses[0];
    torch.is_negated = (bool (*)(void *const *))addresses[1];
    torch.needs_gradient = (bool (*)(const void *))addresses[2];
    return Py_BuildValue("NNN", PyCFunction_New(&questions[0], NULL), PyCFunction_New(&questions[1], NULL),
                         PyCFunction_New(&questions[2], NULL));
}
