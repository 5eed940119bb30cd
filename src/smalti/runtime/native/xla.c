/* The XLA handlers: one for all kernels, and one for all handlers that are written in Python.
 *
 * A custom call has one attribute, an array of integers. It starts with the key of what to call, which is a hash and
 * not an address, so it keeps its meaning in JAX's persistent cache. For a kernel, two numbers follow for each
 * parameter: where its value is, and which one it is. */
#include "xla.h"

#include "launch.h"

enum Place { ABSENT, OPERAND, RESULT, CONSTANT, FETCHED };
enum { BUCKETS = 256, HOST_ALIGNMENT = 256 };

/* Entries are added under the interpreter lock and never removed, so they can be read without it. */
typedef struct Entry {
    int64_t key, device;
    const Executable *executable;
    struct Entry *next;
} Entry;

static _Atomic(Entry *) registry[BUCKETS];
static PyObject *hooks;

static const Executable *find(int64_t key, int64_t device) {
    for (const Entry *entry = registry[(uint64_t)key % BUCKETS]; entry; entry = entry->next)
        if (entry->key == key && entry->device == device) return entry->executable;
    return NULL;
}

PyObject *xla_publish(PyObject *Py_UNUSED(module), PyObject *arguments) {
    long long key, device;
    PyObject *capsule;
    if (!PyArg_ParseTuple(arguments, "LLO", &key, &device, &capsule) || !executable_of(capsule)) return NULL;
    if (find(key, device)) return Py_NewRef(Py_None);
    Entry *entry = malloc(sizeof *entry);
    if (!entry) return PyErr_NoMemory();
    *entry = (Entry){key, device, executable_of(Py_NewRef(capsule)), registry[(uint64_t)key % BUCKETS]};
    registry[(uint64_t)key % BUCKETS] = entry;
    return Py_NewRef(Py_None);
}

static void *error(const XlaFrame *frame, const char *message) {
    XlaErrorCreate request = {sizeof request, NULL, message, XLA_INVALID_ARGUMENT};
    return frame->api->create_error(&request);
}

/* Turns the pending exception, if there is one, into XLA's error, and lets go of the interpreter. */
static void *leave_python(const XlaFrame *frame, PyGILState_STATE lock) {
    PyObject *type, *value, *traceback;
    void *failure = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    if (type) {
        PyErr_NormalizeException(&type, &value, &traceback);
        if (traceback) PyException_SetTraceback(value, traceback);
        PyObject *text = PyObject_CallMethod(hooks, "explain", "(O)", value);
        failure = error(frame, text ? PyBytes_AsString(text) : "a smalti call failed");
        PyErr_Clear();
        Py_XDECREF(text), Py_DECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
    }
    PyGILState_Release(lock);
    return failure;
}

typedef struct {
    const int64_t *numbers;
    size_t count;
    int64_t device;
    void *stream;
} Site;

static void *read_site(const XlaFrame *frame, int32_t device_type, Site *site) {
    const XlaAttributes *attributes = &frame->attributes;
    if (attributes->count != 1 || attributes->types[0] != XLA_ARRAY || attributes->items[0]->count < 1)
        return error(frame, "this custom call was not made by smalti");
    *site = (Site){attributes->items[0]->items, attributes->items[0]->count, device_key(DL_CPU, 0), NULL};
    if (device_type == DL_CPU) return NULL;
    XlaStreamGet stream = {sizeof stream, NULL, frame->context, NULL};
    XlaOrdinalGet ordinal = {sizeof ordinal, NULL, frame->context, 0};
    void *failure = frame->api->get_stream(&stream);
    if (!failure) failure = frame->api->get_ordinal(&ordinal);
    site->stream = stream.stream, site->device = device_key(device_type, ordinal.ordinal);
    return failure;
}

/* A scalar that XLA computed is in the device's memory, and kernels take scalars by value. */
static bool fetch(const Executable *executable, const Site *site, const Parameter *parameter, void *data, int64_t *slot) {
    const Driver *driver = &executable->driver;
    if (site->device == device_key(DL_CPU, 0)) memcpy(slot, data, parameter->item_bytes);
    else if (driver->copy_to_host(slot, (uint64_t)data, parameter->item_bytes, site->stream) || driver->synchronize(site->stream))
        return false;
    int unused = 64 - 8 * parameter->item_bytes;
    if (parameter->role == INTEGER && parameter->lowest < 0) *slot = (int64_t)((uint64_t)*slot << unused) >> unused;
    return true;
}

/* Dtypes were checked while tracing. */
static const char *read_parameter(const XlaFrame *frame, const Executable *executable, const Site *site, Py_ssize_t index,
                                  View *view, int64_t *slot) {
    const Parameter *parameter = &executable->parameters.items[index];
    int64_t place = site->numbers[1 + 2 * index], which = site->numbers[2 + 2 * index];
    view->present = place == OPERAND || place == RESULT;
    if (place == CONSTANT) *slot = which;
    if (place == CONSTANT || place == ABSENT) return NULL;
    const XlaBuffers *buffers = place == RESULT ? &frame->results : &frame->operands;
    if (which < 0 || which >= buffers->count) return "this custom call does not match its smalti kernel";
    const XlaBuffer *buffer = buffers->items[which];
    if (place == FETCHED) return fetch(executable, site, parameter, buffer->data, slot) ? NULL : "cannot read a scalar from the device";
    view->read_only = place == OPERAND, view->dtype = parameter->dtype, view->address = (int64_t)buffer->data;
    view->device_type = site->device >> 32, view->device_id = (int32_t)site->device;
    set_layout(view, buffer->rank, buffer->shape, NULL);
    return NULL;
}

/* On a GPU the workspaces are further results. On the host they come from malloc. */
static bool allocate_workspaces(const Executable *executable, Py_ssize_t first, int64_t *slots) {
    for (Py_ssize_t i = first; i < executable->parameters.count; i++) {
        const Parameter *parameter = &executable->parameters.items[i];
        int64_t last = 0;
        for (int axis = 0; axis < parameter->rank; axis++)
            if (slots[parameter->shape[axis]]) last += (slots[parameter->shape[axis]] - 1) * slots[parameter->strides[axis]];
        int64_t bytes = ((last + 1) * parameter->item_bytes / HOST_ALIGNMENT + 1) * HOST_ALIGNMENT;
        if (!(slots[i] = (int64_t)aligned_alloc(HOST_ALIGNMENT, bytes))) return false;
    }
    return true;
}

static void *report(const XlaFrame *frame, const Executable *executable, const View *views, Py_ssize_t count,
                    const int64_t *slots, Fault fault) {
    PyGILState_STATE lock = PyGILState_Ensure();
    raise_fault(executable, views, count, slots, fault);
    return leave_python(frame, lock);
}

static void *run_kernel(const XlaFrame *frame, const Executable *executable, const Site *site) {
    Py_ssize_t count = executable->parameters.count;
    if (site->device == device_key(DL_CPU, 0)) count = executable->given + executable->results;
    if (site->count < 1 + 2 * (size_t)count)
        return error(frame, "this smalti kernel needs a workspace on the GPU, but was traced with the CPU as JAX's default device");
    int64_t slots[executable->slots.count];
    memcpy(slots, executable->slots.items, sizeof slots);
    View views[count + 1];
    for (Py_ssize_t i = 0; i < count; i++) {
        const char *problem = read_parameter(frame, executable, site, i, &views[i], &slots[i]);
        if (problem) return error(frame, problem);
    }
    Fault fault;
    if (!bind_views(executable, views, count, slots, &fault)) return report(frame, executable, views, count, slots, fault);
    void *failure = NULL;
    if (!allocate_workspaces(executable, count, slots)) {
        failure = error(frame, "there is no memory for a smalti kernel's workspace");
    } else if (executable->engine == IN_PYTHON) {
        PyGILState_STATE lock = PyGILState_Ensure();
        run_in_python(executable, slots, site->stream, Py_None);
        failure = leave_python(frame, lock);
    } else if (!run_launches(executable, slots, site->stream, &fault)) {
        failure = report(frame, executable, views, count, slots, fault);
    }
    for (Py_ssize_t i = count; i < executable->parameters.count; i++) free((void *)slots[i]);
    return failure;
}

static void *call_kernel(const XlaFrame *frame, const Site *site) {
    const Executable *executable = find(site->numbers[0], site->device);
    if (!executable) { /* tracing did not foresee this device */
        PyGILState_STATE lock = PyGILState_Ensure();
        Py_XDECREF(PyObject_CallMethod(hooks, "publish", "LL", (long long)site->numbers[0], (long long)site->device));
        void *failure = leave_python(frame, lock);
        if (failure) return failure;
        executable = find(site->numbers[0], site->device);
    }
    return run_kernel(frame, executable, site);
}

static PyObject *pack_addresses(const XlaBuffers *buffers) {
    int64_t addresses[buffers->count + 1];
    for (int64_t i = 0; i < buffers->count; i++) addresses[i] = (int64_t)buffers->items[i]->data;
    return pack_numbers(addresses, buffers->count);
}

static void *call_python(const XlaFrame *frame, const Site *site) {
    PyGILState_STATE lock = PyGILState_Ensure();
    Py_XDECREF(PyObject_CallMethod(hooks, "execute", "LLNNNN", (long long)site->numbers[0], (long long)site->device,
                                   PyLong_FromVoidPtr(site->stream), PyLong_FromVoidPtr((void *)frame),
                                   pack_addresses(&frame->operands), pack_addresses(&frame->results)));
    return leave_python(frame, lock);
}

static void *handle(const XlaFrame *frame, void *(*call)(const XlaFrame *, const Site *), int32_t device_type,
                    uint32_t traits) {
    if (frame->extensions && frame->extensions->type == XLA_METADATA) {
        XlaMetadata *metadata = frame->extensions->metadata;
        metadata->version = (XlaVersion){sizeof(XlaVersion), NULL, XLA_MAJOR, XLA_MINOR};
        metadata->traits = traits;
        return NULL;
    }
    if (frame->stage != XLA_EXECUTE) return NULL;
    Site site = {0};
    void *failure = read_site(frame, device_type, &site);
    return failure ? failure : call(frame, &site);
}

/* XLA asks for the traits of each entry point, and tells none its platform. A kernel call that waits for the device
 * cannot be part of a command buffer. */
static void *kernel_on_host(XlaFrame *frame) { return handle(frame, call_kernel, DL_CPU, 0); }
static void *kernel_on_cuda(XlaFrame *frame) { return handle(frame, call_kernel, DL_CUDA, XLA_FITS_COMMAND_BUFFERS); }
static void *waiting_kernel_on_cuda(XlaFrame *frame) { return handle(frame, call_kernel, DL_CUDA, 0); }
static void *python_on_host(XlaFrame *frame) { return handle(frame, call_python, DL_CPU, 0); }
static void *python_on_cuda(XlaFrame *frame) { return handle(frame, call_python, DL_CUDA, 0); }

PyObject *xla_handlers(PyObject *Py_UNUSED(module), PyObject *given) {
    hooks = Py_NewRef(given);
#define ENTRY(target, platform, function) target, platform, PyCapsule_New((void *)function, NULL, NULL)
    return Py_BuildValue("[(ssN)(ssN)(ssN)(ssN)(ssN)(ssN)]", ENTRY("smalti_kernel", "cpu", kernel_on_host),
                         ENTRY("smalti_kernel", "CUDA", kernel_on_cuda),
                         ENTRY("smalti_waiting_kernel", "cpu", kernel_on_host),
                         ENTRY("smalti_waiting_kernel", "CUDA", waiting_kernel_on_cuda),
                         ENTRY("smalti_handler", "cpu", python_on_host), ENTRY("smalti_handler", "CUDA", python_on_cuda));
}

static PyObject *failed(const XlaFrame *frame, void *failure, const char *what, Py_ssize_t bytes) {
    XlaErrorDestroy request = {sizeof request, NULL, failure};
    frame->api->destroy_error(&request);
    return PyErr_Format(PyExc_MemoryError, "XLA cannot %s %zd bytes", what, bytes);
}

/* These two take the frame of a call that is in progress. */
PyObject *xla_allocate(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long address;
    Py_ssize_t bytes, alignment;
    if (!PyArg_ParseTuple(arguments, "Knn", &address, &bytes, &alignment)) return NULL;
    const XlaFrame *frame = (const XlaFrame *)address;
    XlaAllocate request = {sizeof request, NULL, frame->context, bytes, alignment, NULL};
    PyThreadState *thread = PyEval_SaveThread(); /* the allocator may wait for memory */
    void *failure = frame->api->allocate(&request);
    PyEval_RestoreThread(thread);
    return failure ? failed(frame, failure, "allocate", bytes) : PyLong_FromVoidPtr(request.data);
}

PyObject *xla_free(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long address, data;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "KKn", &address, &data, &bytes)) return NULL;
    const XlaFrame *frame = (const XlaFrame *)address;
    XlaFree request = {sizeof request, NULL, frame->context, bytes, (void *)data};
    void *failure = frame->api->free(&request);
    return failure ? failed(frame, failure, "free", bytes) : Py_NewRef(Py_None);
}
