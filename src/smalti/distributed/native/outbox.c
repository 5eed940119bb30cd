/* The sending side of the control links, and this process's sign of life. Neither needs the GIL.
 *
 * One thread writes out whatever a socket did not take at once, and sends each idle link a heartbeat: a zero byte
 * between frames. It also holds a robust mutex in a page that the other ranks of the host map. The kernel releases
 * that mutex as soon as the process is killed, before it tears down the process's memory and only then its sockets,
 * which for a large process takes tens of milliseconds.
 */
#include "native.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_LINKS = 4 * MAX_RANKS };

typedef struct Frame {
    struct Frame *next;
    size_t bytes, sent;
    int enclosed; /* a descriptor that travels with the first byte, or -1 */
    char data[];
} Frame;

typedef struct {
    int socket;
    Frame *first, *last;
} Link;

typedef struct {
    PyObject_HEAD
    pthread_mutex_t lock, *life;
    pthread_t thread;
    sem_t started;
    double interval;
    int bell, depth, count;
    bool running;
    Link links[MAX_LINKS];
} Outbox;

static void drop_first(Link *link) {
    Frame *frame = link->first;
    link->first = frame->next;
    if (frame->enclosed >= 0) close(frame->enclosed);
    free(frame);
}

static ssize_t send_part(int socket, Frame *frame) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct iovec part = {frame->data + frame->sent, frame->bytes - frame->sent};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    if (frame->enclosed >= 0 && !frame->sent) {
        message.msg_control = control, message.msg_controllen = sizeof control;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        rights->cmsg_level = SOL_SOCKET, rights->cmsg_type = SCM_RIGHTS, rights->cmsg_len = CMSG_LEN(sizeof(int));
        memcpy(CMSG_DATA(rights), &frame->enclosed, sizeof(int));
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void flush(Link *link) {
    while (link->first) {
        ssize_t sent = send_part(link->socket, link->first);
        if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return;
        if (sent < 0) shutdown(link->socket, SHUT_RDWR); /* a frame is lost, so both ends must see the link break */
        if (sent < 0 || (link->first->sent += sent) == link->first->bytes) drop_first(link);
    }
}

/* Bytes that are still on their way will count as a heartbeat, and more would only fill the buffer. */
static void beat(const Link *link) {
    int queued = 0;
    ioctl(link->socket, SIOCOUTQ, &queued);
    if (!link->first && !queued) send(link->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void *run(void *argument) {
    Outbox *self = argument;
    struct pollfd waits[MAX_LINKS + 1] = {{self->bell, POLLIN, 0}};
    double next_beat = 0;
    pthread_mutex_lock(self->life);
    sem_post(&self->started);
    pthread_mutex_lock(&self->lock);
    while (self->running) {
        double now = monotonic();
        bool due = now >= next_beat;
        int count = 1;
        if (due) next_beat = now + self->interval;
        for (Link *link = self->links; link < self->links + self->count; link++) {
            flush(link);
            if (due) beat(link);
            if (link->first) waits[count++] = (struct pollfd){link->socket, POLLOUT, 0};
        }
        pthread_mutex_unlock(&self->lock);
        eventfd_t rings;
        poll(waits, count, (int)((next_beat - now) * 1000) + 1);
        eventfd_read(self->bell, &rings);
        pthread_mutex_lock(&self->lock);
    }
    pthread_mutex_unlock(&self->lock);
    pthread_mutex_unlock(self->life);
    return NULL;
}

/* In a forked child the thread does not exist and the lock may be held for ever, so there the outbox does nothing. */
static bool enter(Outbox *self) { return self->depth == fork_depth && !pthread_mutex_lock(&self->lock); }

static PyObject *leave(Outbox *self, PyObject *result) {
    pthread_mutex_unlock(&self->lock);
    return Py_NewRef(result);
}

static Link *find(Outbox *self, int socket) {
    for (Link *link = self->links; link < self->links + self->count; link++)
        if (link->socket == socket) return link;
    return NULL;
}

static void remove_link(Outbox *self, Link *link) {
    flush(link);
    while (link->first) drop_first(link);
    *link = self->links[--self->count];
}

static PyObject *outbox_attach(PyObject *object, PyObject *arguments) {
    Outbox *self = (Outbox *)object;
    int socket;
    if (!PyArg_ParseTuple(arguments, "i", &socket)) return NULL;
    if (!enter(self)) Py_RETURN_FALSE;
    if (!self->running || self->count == MAX_LINKS) return leave(self, Py_False);
    self->links[self->count++] = (Link){.socket = socket};
    return leave(self, Py_True);
}

static PyObject *outbox_detach(PyObject *object, PyObject *arguments) {
    Outbox *self = (Outbox *)object;
    int socket;
    if (!PyArg_ParseTuple(arguments, "i", &socket)) return NULL;
    if (!enter(self)) Py_RETURN_NONE;
    Link *link = find(self, socket);
    if (link) remove_link(self, link);
    return leave(self, Py_None);
}

static PyObject *outbox_send(PyObject *object, PyObject *arguments) {
    Outbox *self = (Outbox *)object;
    int socket, enclosed;
    const char *data;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "iy#i", &socket, &data, &bytes, &enclosed)) return NULL;
    if (enclosed >= 0 && (enclosed = fcntl(enclosed, F_DUPFD_CLOEXEC, 0)) < 0) return PyErr_SetFromErrno(PyExc_OSError);
    Frame *frame = malloc(sizeof(Frame) + bytes);
    bool entered = frame && enter(self);
    Link *link = entered ? find(self, socket) : NULL;
    if (link) {
        *frame = (Frame){.bytes = bytes, .enclosed = enclosed};
        memcpy(frame->data, data, bytes);
        *(link->first ? &link->last->next : &link->first) = frame;
        link->last = frame;
        flush(link);
        if (link->first) eventfd_write(self->bell, 1);
    } else {
        if (enclosed >= 0) close(enclosed);
        if (!frame) return PyErr_NoMemory();
        free(frame);
    }
    return entered ? leave(self, Py_None) : Py_NewRef(Py_None);
}

static void stop(Outbox *self) {
    if (!enter(self)) return;
    bool was_running = self->running;
    self->running = false;
    while (self->count) remove_link(self, self->links);
    pthread_mutex_unlock(&self->lock);
    if (was_running) {
        eventfd_write(self->bell, 1);
        pthread_join(self->thread, NULL);
    }
    if (self->bell >= 0) close(self->bell);
    if (self->life != MAP_FAILED) munmap(self->life, sizeof *self->life);
    self->bell = -1, self->life = MAP_FAILED;
}

static PyObject *outbox_close(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    stop((Outbox *)object);
    Py_RETURN_NONE;
}

static void outbox_free(PyObject *object) {
    stop((Outbox *)object);
    free_object(object);
}

static pthread_mutex_t *map_life(int descriptor) {
    return mmap(NULL, sizeof(pthread_mutex_t), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
}

/* Returns an error number. */
static int start(Outbox *self, int life) {
    if (ftruncate(life, sizeof *self->life) || (self->life = map_life(life)) == MAP_FAILED) return errno;
    if ((self->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) return errno;
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    int error = pthread_mutex_init(self->life, &robust);
    if (error) return error;
    sigset_t all, before; /* signals are for Python's threads */
    sigfillset(&all);
    sem_init(&self->started, 0, 0);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    self->running = true;
    if ((error = pthread_create(&self->thread, NULL, run, self))) self->running = false;
    else while (sem_wait(&self->started)) {}
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

static PyObject *outbox_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int life;
    double interval;
    if (!PyArg_ParseTuple(arguments, "id", &life, &interval)) return NULL;
    Outbox *self = (Outbox *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    pthread_mutex_init(&self->lock, NULL);
    self->life = MAP_FAILED, self->bell = -1, self->interval = interval, self->depth = fork_depth;
    int error = start(self, life);
    if (!error) return (PyObject *)self;
    Py_DECREF(self);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

PyObject *await_end(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int descriptor, seconds, error;
    if (!PyArg_ParseTuple(arguments, "ii", &descriptor, &seconds)) return NULL;
    pthread_mutex_t *life = map_life(descriptor);
    if (life == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    Py_BEGIN_ALLOW_THREADS
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += seconds;
    error = pthread_mutex_timedlock(life, &limit);
    if (error == EOWNERDEAD) pthread_mutex_consistent(life);
    if (!error || error == EOWNERDEAD) pthread_mutex_unlock(life); /* for the next watcher */
    munmap(life, sizeof *life);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(!error || error == EOWNERDEAD);
}

static PyMethodDef methods[] = {
    {"attach", outbox_attach, METH_VARARGS, NULL},
    {"detach", outbox_detach, METH_VARARGS, NULL},
    {"send", outbox_send, METH_VARARGS, NULL},
    {"close", outbox_close, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, outbox_new}, {Py_tp_dealloc, outbox_free}, {Py_tp_methods, methods}, {0}};

PyType_Spec outbox_spec = {"smalti.distributed._native.Outbox", sizeof(Outbox), 0, Py_TPFLAGS_DEFAULT, slots};
