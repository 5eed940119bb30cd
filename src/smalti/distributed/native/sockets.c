/* Sending and receiving on several sockets at once, without the GIL, until all is done or a bell rings.
 *
 * One thread's copying bounds the speed of a large flow, and the kernel lets one thread at a time copy on a socket. So
 * the second half of such a flow takes a second socket, and a second thread. */
#include "native.h"

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/socket.h>

typedef enum { DONE, RUNG, BROKEN, EXPIRED, RAISED } Status;
enum { NAP_MILLISECONDS = 50, MOST_BYTES_AT_ONCE = 512 << 10, MOST_BYTES_IN_ONE_LANE = 4 << 20 };
static const double SPIN_SECONDS = 100e-6;

typedef struct {
    int socket;
    short direction; /* POLLOUT or POLLIN */
    char *address;
    size_t left;
} Flow;

/* The flows of one thread. */
typedef struct {
    Flow flows[2 * MAX_RANKS];
    int count, bell;
    double deadline;
    _Atomic Status *outcome; /* the first failure of any lane, which ends the other too */
    PyThreadState *thread;   /* NULL in the second */
} Lane;

/* Reads a list of (socket, second socket or -1, address, bytes), and leaves out the empty ones. */
static bool parse_flows(PyObject *list, short direction, Lane *first, Lane *second) {
    Py_ssize_t length = PyList_Size(list);
    if (length > MAX_RANKS) PyErr_SetString(PyExc_ValueError, "too many sockets");
    for (Py_ssize_t index = 0; index < length && !PyErr_Occurred(); index++) {
        int socket, other;
        unsigned long long number, bytes;
        if (!PyArg_Parse(PyList_GetItem(list, index), "(iiKK)", &socket, &other, &number, &bytes) || !bytes) continue;
        char *address = (char *)(uintptr_t)number;
        size_t rest = other >= 0 && bytes > MOST_BYTES_IN_ONE_LANE ? bytes / 2 : 0;
        first->flows[first->count++] = (Flow){socket, direction, address, bytes - rest};
        if (rest) second->flows[second->count++] = (Flow){other, direction, address + bytes - rest, rest};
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

static Status await_any(Lane *lane) {
    struct pollfd waits[2 * MAX_RANKS + 1] = {{lane->bell, POLLIN, 0}};
    for (int index = 0; index < lane->count; index++)
        waits[index + 1] = (struct pollfd){lane->flows[index].socket, lane->flows[index].direction, 0};
    if (poll(waits, lane->count + 1, NAP_MILLISECONDS) > 0) return waits[0].revents ? RUNG : DONE;
    if (!lane->thread) return DONE;
    PyEval_RestoreThread(lane->thread);
    bool raised = PyErr_CheckSignals() < 0;
    lane->thread = PyEval_SaveThread();
    return raised ? RAISED : DONE;
}

static Status run_flows(Lane *lane) {
    double sleep_after = 0;
    while (lane->count && *lane->outcome == DONE) {
        bool has_moved = false;
        for (int index = 0; index < lane->count; index++) {
            ssize_t moved = advance(&lane->flows[index]);
            if (moved < 0) return BROKEN;
            has_moved |= moved > 0;
            if (!lane->flows[index].left) lane->flows[index--] = lane->flows[--lane->count];
        }
        if (has_moved) {
            sleep_after = 0;
            continue;
        }
        double now = monotonic();
        if (!sleep_after) sleep_after = now + SPIN_SECONDS;
        Status status = DONE;
        if (now < sleep_after) sched_yield();
        else status = now > lane->deadline ? EXPIRED : await_any(lane);
        if (status != DONE) return status;
    }
    return DONE;
}

static void *run_lane(void *lane) {
    Status status = run_flows(lane), so_far = DONE;
    atomic_compare_exchange_strong(((Lane *)lane)->outcome, &so_far, status);
    return NULL;
}

PyObject *transfer(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *sends, *receives;
    int bell;
    double deadline;
    if (!PyArg_ParseTuple(arguments, "O!O!id", &PyList_Type, &sends, &PyList_Type, &receives, &bell, &deadline)) return NULL;
    _Atomic Status outcome = DONE;
    Lane lanes[2], *first = &lanes[0], *second = &lanes[1];
    for (Lane *lane = first; lane <= second; lane++)
        lane->count = 0, lane->bell = bell, lane->deadline = deadline, lane->outcome = &outcome, lane->thread = NULL;
    if (!parse_flows(sends, POLLOUT, first, second) || !parse_flows(receives, POLLIN, first, second)) return NULL;
    first->thread = PyEval_SaveThread();
    pthread_t helper;
    bool has_helper = second->count && !pthread_create(&helper, NULL, run_lane, second);
    run_lane(first);
    if (has_helper) pthread_join(helper, NULL);
    else run_lane(second);
    PyEval_RestoreThread(first->thread);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(outcome);
}
