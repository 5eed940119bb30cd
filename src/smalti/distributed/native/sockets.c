/* Sending and receiving on several sockets at once, without the GIL, until all is done or a bell rings. */
#include "native.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

typedef enum { DONE, RUNG, BROKEN, EXPIRED, RAISED } Status;
enum { NAP_MILLISECONDS = 50, MOST_BYTES_AT_ONCE = 512 << 10 };
static const double SPIN_SECONDS = 100e-6;

typedef struct {
    int socket;
    short direction; /* POLLOUT or POLLIN */
    char *address;
    size_t left;
} Flow;

/* Reads a list of (socket, address, bytes), and leaves out the empty ones. */
static bool parse_flows(PyObject *list, short direction, Flow *flows, int *count) {
    Py_ssize_t length = PyList_Size(list);
    if (length > MAX_RANKS) PyErr_SetString(PyExc_ValueError, "too many sockets");
    for (Py_ssize_t index = 0; index < length && !PyErr_Occurred(); index++) {
        int socket;
        unsigned long long address, bytes;
        if (PyArg_Parse(PyList_GetItem(list, index), "(iKK)", &socket, &address, &bytes) && bytes)
            flows[(*count)++] = (Flow){socket, direction, (char *)(uintptr_t)address, bytes};
    }
    return !PyErr_Occurred();
}

/* The bytes that have moved, or -1 if the connection is broken. */
static ssize_t advance(Flow *flow) {
    size_t bytes = flow->left < MOST_BYTES_AT_ONCE ? flow->left : MOST_BYTES_AT_ONCE;
    ssize_t moved = flow->direction == POLLOUT ? send(flow->socket, flow->address, bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                               : recv(flow->socket, flow->address, bytes, MSG_DONTWAIT);
    if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : -1;
    flow->address += moved, flow->left -= moved;
    return moved;
}

static Status await_any(const Flow *flows, int count, int bell, PyThreadState **thread) {
    struct pollfd waits[2 * MAX_RANKS + 1] = {{bell, POLLIN, 0}};
    for (int index = 0; index < count; index++) waits[index + 1] = (struct pollfd){flows[index].socket, flows[index].direction, 0};
    if (poll(waits, count + 1, NAP_MILLISECONDS) > 0) return waits[0].revents ? RUNG : DONE;
    PyEval_RestoreThread(*thread);
    bool raised = PyErr_CheckSignals() < 0;
    *thread = PyEval_SaveThread();
    return raised ? RAISED : DONE;
}

static Status run_flows(Flow *flows, int count, int bell, double deadline, PyThreadState **thread) {
    double sleep_after = 0;
    while (count) {
        bool has_moved = false;
        for (int index = 0; index < count; index++) {
            ssize_t moved = advance(&flows[index]);
            if (moved < 0) return BROKEN;
            has_moved |= moved > 0;
            if (!flows[index].left) flows[index--] = flows[--count];
        }
        if (has_moved) {
            sleep_after = 0;
            continue;
        }
        double now = monotonic();
        if (!sleep_after) sleep_after = now + SPIN_SECONDS;
        Status status = DONE;
        if (now < sleep_after) sched_yield();
        else status = now > deadline ? EXPIRED : await_any(flows, count, bell, thread);
        if (status != DONE) return status;
    }
    return DONE;
}

PyObject *transfer(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *sends, *receives;
    int bell, count = 0;
    double deadline;
    Flow flows[2 * MAX_RANKS];
    if (!PyArg_ParseTuple(arguments, "O!O!id", &PyList_Type, &sends, &PyList_Type, &receives, &bell, &deadline)) return NULL;
    if (!parse_flows(sends, POLLOUT, flows, &count) || !parse_flows(receives, POLLIN, flows, &count)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    Status status = run_flows(flows, count, bell, deadline, &thread);
    PyEval_RestoreThread(thread);
    return status == RAISED ? NULL : PyLong_FromLong(status);
}
