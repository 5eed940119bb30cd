/* Lends memory to any framework through DLPack. */
#include "tensors.h"

typedef struct {
    union {
        DlVersionedTensor versioned;
        DlManagedTensor unversioned;
    };
    PyObject *owner;
    int64_t shape[MAX_RANK], strides[MAX_RANK];
} Loan;

static void end_loan(Loan *loan) {
    if (Py_IsInitialized()) {
        PyGILState_STATE lock = PyGILState_Ensure();
        Py_DECREF(loan->owner);
        PyGILState_Release(lock);
    }
    free(loan);
}

/* A consumer renames the capsule, and ends the loan itself. */
static void drop_unconsumed(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (name && strncmp(name, "used_", 5)) end_loan(PyCapsule_GetPointer(capsule, name));
}

/* export_tensor(the fields of a View, read_only, owner, versioned) gives a capsule that keeps `owner` alive. */
PyObject *export_tensor(PyObject *Py_UNUSED(module), PyObject *arguments) {
    long long address, device, dtype;
    int rank, read_only, versioned = true;
    PyObject *shape, *strides, *owner;
    if (!PyArg_ParseTuple(arguments, "(LLLiO!O!)pO|p", &address, &device, &dtype, &rank, &PyTuple_Type, &shape,
                          &PyTuple_Type, &strides, &read_only, &owner, &versioned))
        return NULL;
    if (rank > MAX_RANK || PyTuple_Size(shape) != rank || PyTuple_Size(strides) != rank)
        return PyErr_Format(PyExc_BufferError, "cannot lend a tensor of %d dimensions", rank);
    Loan *loan = malloc(sizeof *loan);
    if (!loan) return PyErr_NoMemory();
    DlTensor tensor = {(void *)address, device >> 32, (int32_t)device, rank, dtype & 0xff, dtype >> 8 & 0xff,
                       dtype >> 16 & 0xffff, loan->shape, loan->strides, 0};
    loan->owner = Py_NewRef(owner);
    if (versioned) loan->versioned = (DlVersionedTensor){1, 1, NULL, (void *)end_loan, read_only ? DL_READ_ONLY : 0, tensor};
    else loan->unversioned = (DlManagedTensor){tensor, NULL, (void *)end_loan};
    for (int axis = 0; axis < rank; axis++) {
        loan->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        loan->strides[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides, axis));
    }
    const char *name = versioned ? "dltensor_versioned" : "dltensor";
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(loan, name, drop_unconsumed);
    if (!capsule) end_loan(loan);
    return capsule;
}
