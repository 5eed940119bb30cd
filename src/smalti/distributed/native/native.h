/* What the parts of smalti.distributed._native share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum { MAX_RANKS = 256, SLOT_BYTES = 256 << 10 };

/* Reduces `count` arrays of `bytes` bytes, in their order, into `target`, which may be one of them. */
typedef void Kernel(char *target, const char *const *sources, int count, size_t bytes, int divisor);

typedef struct {
    const char *name; /* "float32.sum" */
    Kernel *kernel;
} NamedKernel;

extern const NamedKernel kernels[];
extern const int kernel_count;

/* The kernel with this index, or NULL with an exception set. */
Kernel *find_kernel(int index);

/* How many forks lie between the process that imported the module and this one. */
extern int fork_depth;

extern PyType_Spec segment_spec, outbox_spec;

void release_guard(void *guard);
void run_guarded(void *node);

PyObject *segment_bytes(PyObject *module, PyObject *ranks);
PyObject *transfer(PyObject *module, PyObject *arguments);
PyObject *await_end(PyObject *module, PyObject *arguments);

/* Python's time.monotonic(). */
static inline double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static inline void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}
