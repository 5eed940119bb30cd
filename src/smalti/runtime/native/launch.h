/* A launch plan as tables, and the steps of a call.
 *
 * Every number of a call lives in one array of 64-bit slots. Slot i holds the address or the bits of parameter i;
 * after those come dynamic sizes, constants, and the results of a short straight-line program. table.py writes the
 * records below, whose fields are all int64_t, and has checked them. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "dlpack.h"
#include "driver.h"

enum { MAX_RANK = 12, MAX_MAP_RANK = 5, CACHED_MAPS = 32 };

typedef int64_t Slot;

enum Role { TENSOR, INTEGER, FLOAT32, FLOAT64, NARROW_FLOAT, POINTER };

/* The parameters that a caller gives come first, then the results, then the workspaces. */
typedef struct {
    int64_t role, dtype, item_bytes, packed, rank, optional, written, strided, alignment;
    int64_t lowest, highest; /* of an integer */
    Slot zeroed_bytes;
    Slot shape[MAX_RANK], strides[MAX_RANK]; /* a pointer keeps the byte count of its tensor in shape[0] */
} Parameter;

/* size = (extent or stride * scale - offset) / divisor. A later source overrides an earlier one. */
typedef struct {
    Slot size;
    int64_t parameter, is_stride, axis, scale, offset, divisor;
} Source;

enum Operator { ADD, MULTIPLY, DIVIDE, REMAINDER, MINIMUM, MAXIMUM, LESS, EQUAL, BOTH, EITHER };

typedef struct {
    int64_t operator;
    Slot result, left, right;
} Operation;

/* Two tensors that must not overlap, except perhaps by being the same. */
typedef struct {
    int64_t written, other, may_alias;
} Pair;

typedef struct {
    Slot address, needed, empty;
    int64_t spare, clear_spare; /* the memory that stands in for an empty tensor */
    int64_t dtype, rank, swizzle;
    Slot box[MAX_MAP_RANK], shape[MAX_MAP_RANK], strides[MAX_MAP_RANK];
} Map;

typedef struct {
    int64_t function;
    Slot needed, grid[3];
    int64_t block[3], cluster[3], shared_bytes, cooperative;
    Slot overlaps, spread_bytes;
    int64_t triggers;
    int64_t first_argument, argument_count, early_count; /* the parameters that it reads early follow its arguments */
} Launch;

typedef struct {
    uint64_t address, shape[MAX_MAP_RANK], strides[MAX_MAP_RANK];
    uint32_t box[MAX_MAP_RANK], padding; /* keys are compared as bytes */
} MapKey;

typedef struct {
    Descriptor descriptor;
    MapKey key;
    atomic_bool busy;
} CachedMap;

#define ARRAY(type) struct { type *items; Py_ssize_t count; }

enum Engine { ON_DEVICE, ON_HOST, IN_PYTHON };

/* Host code gets the addresses of its arguments, and returns null or what went wrong. */
typedef const char *HostFunction(void **arguments, const int64_t grid[3]);

/* A plan, ready for one device. */
typedef struct {
    ARRAY(int64_t) slots; /* as a call starts */
    ARRAY(Parameter) parameters;
    ARRAY(Source) sources;
    ARRAY(Operation) operations;
    ARRAY(Slot) requirements; /* none may be zero */
    ARRAY(Pair) pairs;
    ARRAY(Map) maps;
    ARRAY(Launch) launches;
    ARRAY(Slot) arguments; /* ~i is tensor map i */
    Py_ssize_t given, results;
    int engine;
    Driver driver;
    void *context;
    CachedMap *cache; /* CACHED_MAPS for each map */
    PyObject *helper; /* does the rare steps in Python: see code.py */
    PyObject *allocators; /* by framework */
} Executable;

/* A tensor that was passed. Strides count elements. */
typedef struct {
    bool present, read_only;
    int32_t device_type, device_id, rank;
    int64_t dtype, address, shape[MAX_RANK], strides[MAX_RANK];
} View;

enum Problem {
    MISSING, WRONG_DTYPE, WRONG_RANK, WRONG_SHAPE, WRONG_STRIDES, NO_MEMORY, MISALIGNED, READ_ONLY, SELF_OVERLAP,
    OVERLAP, UNMET, TOO_LARGE, MAP_FAILED, DRIVER_FAILED, HOST_FAILED,
    NOT_A_TENSOR, NOT_A_NUMBER, UNREADABLE, NEGATED, MIXED_DEVICES, MIXED_STREAMS,
};

typedef struct {
    int problem;
    int64_t index, detail;
} Fault;

static inline int64_t dtype_key(int code, int bits, int lanes) { return code | bits << 8 | (int64_t)lanes << 16; }
static inline int64_t device_key(int32_t type, int32_t id) { return (int64_t)type << 32 | (uint32_t)id; }

static inline bool fail(Fault *fault, int problem, int64_t index, int64_t detail) {
    *fault = (Fault){problem, index, detail};
    return false;
}

/* check.c and run.c need no interpreter lock. */
void set_layout(View *view, int rank, const int64_t *shape, const int64_t *strides);
bool bind_views(const Executable *executable, const View *views, Py_ssize_t count, int64_t *slots, Fault *fault);
bool run_launches(const Executable *executable, int64_t *slots, void *stream, Fault *fault);

/* overlap.c */
typedef struct {
    bool is_free;  /* of any reason not to start early */
    bool triggers; /* whether the launch before lets it start while that one still has blocks */
} Predecessor;

Predecessor follow_last_call(const Executable *executable, const int64_t *slots, void *stream, const Launch *first);

/* executable.c */
PyObject *make_executable(PyObject *module, PyObject *arguments);
Executable *executable_of(PyObject *capsule);
PyObject *pack_numbers(const int64_t *numbers, Py_ssize_t count);
PyObject *pack_view(const View *view);
void raise_fault(const Executable *executable, const View *views, Py_ssize_t count, const int64_t *slots, Fault fault);
bool run_in_python(const Executable *executable, const int64_t *slots, void *stream, PyObject *owner);

/* xla.c */
PyObject *xla_handlers(PyObject *module, PyObject *hooks);
PyObject *xla_publish(PyObject *module, PyObject *arguments);
PyObject *xla_allocate(PyObject *module, PyObject *arguments);
PyObject *xla_free(PyObject *module, PyObject *arguments);
