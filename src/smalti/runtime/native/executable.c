/* Makes an executable from a table, and hands its rare steps to Python. */
#include "launch.h"

static const char CAPSULE[] = "smalti.executable";

Executable *executable_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE); }

static void destroy(PyObject *capsule) {
    Executable *executable = executable_of(capsule);
    Py_XDECREF(executable->helper);
    Py_XDECREF(executable->allocators);
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
    free(executable->cache);
    free(executable);
}

/* The arrays point into the bytes objects of `tables`, which the capsule keeps alive. */
static bool read_tables(Executable *executable, PyObject *tables) {
#define FIELD(name) &executable->name.items, &executable->name.count
    if (!PyArg_ParseTuple(tables, "y#y#y#y#y#y#y#y#y#", FIELD(slots), FIELD(parameters), FIELD(sources),
                          FIELD(operations), FIELD(requirements), FIELD(pairs), FIELD(maps), FIELD(launches),
                          FIELD(arguments)))
        return false;
#define COUNT(name) executable->name.count /= sizeof *executable->name.items
    COUNT(slots), COUNT(parameters), COUNT(sources), COUNT(operations), COUNT(requirements), COUNT(pairs), COUNT(maps);
    COUNT(launches), COUNT(arguments);
    size_t bytes = executable->maps.count * CACHED_MAPS * sizeof(CachedMap);
    if (!bytes) return true;
    if (!(executable->cache = aligned_alloc(_Alignof(CachedMap), bytes))) return PyErr_NoMemory();
    memset(executable->cache, 0, bytes);
    return true;
}

PyObject *make_executable(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Executable draft = {0};
    PyObject *tables, *helper;
    const char *driver;
    Py_ssize_t driver_bytes;
    unsigned long long context;
    if (!PyArg_ParseTuple(arguments, "O!nniy#KO", &PyTuple_Type, &tables, &draft.given, &draft.results, &draft.engine,
                          &driver, &driver_bytes, &context, &helper))
        return NULL;
    if (driver_bytes == sizeof(Driver)) memcpy(&draft.driver, driver, sizeof(Driver));
    else if (draft.engine == ON_DEVICE) return PyErr_Format(PyExc_ValueError, "the table of driver calls is incomplete");
    draft.context = (void *)context;
    Executable *executable = malloc(sizeof draft);
    if (!executable) return PyErr_NoMemory();
    *executable = draft;
    PyObject *capsule = PyCapsule_New(executable, CAPSULE, destroy);
    if (!capsule) return free(executable), NULL;
    PyCapsule_SetContext(capsule, Py_NewRef(tables));
    executable->helper = Py_NewRef(helper);
    if (!(executable->allocators = PyDict_New()) || !read_tables(executable, tables)) Py_CLEAR(capsule);
    return capsule;
}

PyObject *pack_numbers(const int64_t *numbers, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number)) Py_CLEAR(tuple);
    }
    return tuple;
}

/* The fields of views.View, or None. */
PyObject *pack_view(const View *view) {
    if (!view->present) return Py_NewRef(Py_None);
    int rank = view->rank > MAX_RANK ? 0 : view->rank;
    return Py_BuildValue("LLLiNN", (long long)view->address, (long long)device_key(view->device_type, view->device_id),
                         (long long)view->dtype, view->rank, pack_numbers(view->shape, rank),
                         pack_numbers(view->strides, rank));
}

void raise_fault(const Executable *executable, const View *views, Py_ssize_t count, const int64_t *slots, Fault fault) {
    PyObject *seen = PyTuple_New(count);
    for (Py_ssize_t i = 0; seen && i < count; i++) {
        PyObject *view = pack_view(&views[i]);
        if (!view || PyTuple_SetItem(seen, i, view)) Py_CLEAR(seen);
    }
    if (!seen) return;
    Py_XDECREF(PyObject_CallMethod(executable->helper, "refuse", "iLLNN", fault.problem, (long long)fault.index,
                                   (long long)fault.detail, seen, pack_numbers(slots, executable->slots.count)));
}

/* `owner` keeps the tensors alive for as long as anything, such as a traceback, holds a view of them. */
bool run_in_python(const Executable *executable, const int64_t *slots, void *stream, PyObject *owner) {
    PyObject *result = PyObject_CallMethod(executable->helper, "run", "NNO", pack_numbers(slots, executable->slots.count),
                                           PyLong_FromVoidPtr(stream), owner);
    Py_XDECREF(result);
    return result != NULL;
}
