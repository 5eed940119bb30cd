/* Collectives among the ranks of one host, through one shared mapping.
 *
 * A call is a series of rounds. In each, a rank fills its own slot, passes a barrier with all the others, and reads their
 * slots. Rounds alternate between two slots, so a slot is rewritten only after everyone has passed the next barrier.
 *
 * The barrier is one word: a count of arrivals, and a bit that closes it for good. Nobody arrives at a closed barrier, so
 * each barrier either opens for all ranks or for none, whoever dies when. The last barrier of a call therefore decides it.
 * Results of earlier rounds wait in private scratch memory, and the caller's buffers are written only after that barrier.
 * An all_reduce in place instead keeps there what it overwrites, and puts it back if it fails: that saves a pass.
 */
#include "native.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { LINE = 64, PAGE = 4096, LABEL_BYTES = 232 };
enum { BARRIER_CLOSED = 1, BARRIER_SLEEPERS = 2, BARRIER_ARRIVAL = 4 };
enum { TWO_STEP_BYTES = 32 << 10 }; /* above this, ranks split a reduction instead of each doing all of it */
enum { PIECE_BYTES = 1 << 10 };     /* so small that keeping one piece overlaps with reading the peers' next */
typedef enum { DONE, CLOSED, DIFFERENT, EXPIRED, RAISED } Status;

enum { QUICK_LOOKS = 64 }; /* before the first system call, since a peer on another core is mostly that close */
static const double SPIN_SECONDS = 200e-6;
static const struct timespec NAP = {.tv_nsec = 50 * 1000 * 1000};

typedef struct {
    uint64_t sequence, longest, label_bytes;
    char label[LABEL_BYTES];
} Header;

typedef struct {
    PyObject_HEAD
    char *base;
    int rank, size, depth;
    uint32_t barriers; /* passed so far */
} Segment;

typedef struct {
    char *address;
    size_t bytes;
} Span;

typedef struct {
    Segment *segment;
    unsigned long long sequence;
    const char *label;
    Py_ssize_t label_bytes;
    double deadline;
    Kernel *kernel; /* NULL to copy */
    int divisor;
    char *scratch, *originals;
    size_t kept; /* bytes of originals */
    PyThreadState *thread;
} Call;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* How much of `bytes` lies in the window of `width` at `offset`. */
static size_t window(size_t bytes, size_t offset, size_t width) { return offset < bytes ? least(bytes - offset, width) : 0; }

static size_t slots_offset(int size) { return (PAGE + 2 * size * sizeof(Header) + PAGE - 1) / PAGE * PAGE; }

static size_t total_bytes(int size) { return slots_offset(size) + (size_t)2 * size * SLOT_BYTES; }

static _Atomic uint32_t *barrier(const Segment *self) { return (_Atomic uint32_t *)self->base; }

static Header *header(const Segment *self, int rank, uint32_t round) {
    return (Header *)(self->base + PAGE) + 2 * rank + round % 2;
}

static char *slot(const Segment *self, int rank, uint32_t round) {
    return self->base + slots_offset(self->size) + (size_t)(2 * rank + round % 2) * SLOT_BYTES;
}

static char *slot_to_write(const Segment *self) { return slot(self, self->rank, self->barriers); }

static const char *slot_to_read(const Segment *self, int rank) { return slot(self, rank, self->barriers - 1); }

static void copy(char *target, const char *source, size_t bytes) {
    if (bytes) memcpy(target, source, bytes);
}

/* Keep whole lines of input that are about to be overwritten. They are hardly ever read, so they bypass the cache. */
static void keep(Call *call, const char *input, size_t bytes) {
    if (!call->originals) return;
    char *place = call->originals + call->kept;
#ifdef __SSE2__
    for (size_t at = 0; at < bytes; at += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(place + at), _mm_loadu_si128((const __m128i *)(input + at)));
#else
    memcpy(place, input, bytes);
#endif
    call->kept += bytes;
}

static void wake_all(const Segment *self) { syscall(SYS_futex, barrier(self), FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

static uint32_t close_barrier(const Segment *self) {
    uint32_t word = atomic_fetch_or(barrier(self), BARRIER_CLOSED);
    wake_all(self);
    return word;
}

static bool reached(uint32_t word, uint32_t goal) { return (int32_t)(word - goal) >= 0; }

static bool signal_raised(Call *call) {
    PyEval_RestoreThread(call->thread);
    bool raised = PyErr_CheckSignals() < 0;
    call->thread = PyEval_SaveThread();
    return raised;
}

static Status await_barrier(Call *call, uint32_t goal) {
    Segment *self = call->segment;
    double sleep_after = 0;
    for (unsigned looks = 0;; looks++) {
        uint32_t word = atomic_load(barrier(self));
        if (reached(word, goal)) return DONE;
        if (word & BARRIER_CLOSED) return CLOSED;
        if (looks < QUICK_LOOKS) {
#ifdef __SSE2__
            _mm_pause();
#endif
            continue;
        }
        double now = monotonic();
        if (!sleep_after) sleep_after = now + SPIN_SECONDS;
        if (now < sleep_after) {
            sched_yield();
        } else if (now > call->deadline) {
            return reached(close_barrier(self), goal) ? DONE : EXPIRED;
        } else if (atomic_compare_exchange_strong(barrier(self), &word, word | BARRIER_SLEEPERS)) {
            long failed = syscall(SYS_futex, barrier(self), FUTEX_WAIT, word | BARRIER_SLEEPERS, &NAP, NULL, 0);
            if (failed && errno != EAGAIN && signal_raised(call)) return RAISED;
        }
    }
}

static Status pass_barrier(Call *call) {
    Segment *self = call->segment;
    uint32_t goal = (self->barriers + 1) * (uint32_t)self->size * BARRIER_ARRIVAL;
    uint32_t word = atomic_load(barrier(self)), next;
    do {
        if (word & BARRIER_CLOSED) return CLOSED;
        next = word + BARRIER_ARRIVAL;
        if (reached(next, goal)) next &= ~(uint32_t)BARRIER_SLEEPERS;
    } while (!atomic_compare_exchange_weak(barrier(self), &word, next));
    if (word & ~next & BARRIER_SLEEPERS) wake_all(self);
    Status status = await_barrier(call, goal);
    if (status == DONE) self->barriers++;
    return status;
}

/* A call's first barrier. It compares what the ranks called, and turns `longest` into the greatest of all ranks. */
static Status pass_first_barrier(Call *call, size_t *longest) {
    Segment *self = call->segment;
    Header *own = header(self, self->rank, self->barriers);
    own->sequence = call->sequence;
    own->longest = *longest;
    own->label_bytes = call->label_bytes;
    memcpy(own->label, call->label, call->label_bytes);
    Status status = pass_barrier(call);
    for (int rank = 0; rank < self->size && status == DONE; rank++) {
        const Header *other = header(self, rank, self->barriers - 1);
        if (other->sequence != own->sequence || other->label_bytes != own->label_bytes ||
            memcmp(other->label, call->label, call->label_bytes))
            return DIFFERENT;
        if (other->longest > *longest) *longest = other->longest;
    }
    return status;
}

static void reduce_slots(const Call *call, char *target, size_t offset, size_t bytes) {
    const char *sources[MAX_RANKS];
    for (int rank = 0; rank < call->segment->size; rank++) sources[rank] = slot_to_read(call->segment, rank) + offset;
    call->kernel(target, sources, call->segment->size, bytes, call->divisor);
}

/* Sends one source to all ranks, or one to each. Copies into one target for each rank, or reduces into a single one. */
static Status move(Call *call, const Span *sources, int lanes, const Span *targets) {
    Segment *self = call->segment;
    size_t width = SLOT_BYTES / lanes / LINE * LINE, lane = lanes == 1 ? 0 : self->rank * width, longest = 0;
    for (int index = 0; index < lanes; index++)
        if (sources[index].bytes > longest) longest = sources[index].bytes;
    for (size_t offset = 0;; offset += width) {
        for (int index = 0; index < lanes; index++)
            copy(slot_to_write(self) + index * width, sources[index].address + offset,
                 window(sources[index].bytes, offset, width));
        Status status = offset ? pass_barrier(call) : pass_first_barrier(call, &longest);
        if (status != DONE) return status;
        bool decided = offset + width >= longest;
        if (!decided && call->originals) {
            for (size_t at = 0; at < width; at += PIECE_BYTES) {
                keep(call, targets[0].address + offset + at, PIECE_BYTES);
                reduce_slots(call, targets[0].address + offset + at, at, PIECE_BYTES);
            }
            continue;
        }
        char *held = call->scratch;
        for (int index = 0; index < (call->kernel ? 1 : self->size); index++) {
            Span target = targets[index];
            char *out = (decided || !held ? target.address : held) + offset;
            size_t bytes = window(target.bytes, offset, width);
            if (call->kernel) reduce_slots(call, out, lane, bytes);
            else copy(out, slot_to_read(self, index) + lane, bytes);
            if (!held) continue;
            if (decided) copy(target.address, held, least(offset, target.bytes));
            held += target.bytes;
        }
        if (decided) return DONE;
    }
}

/* Each rank reduces one part of every chunk, and then all read all parts. */
static Status reduce_in_parts(Call *call, Span source, char *target) {
    Segment *self = call->segment;
    for (size_t offset = 0;; offset += SLOT_BYTES) {
        size_t chunk = window(source.bytes, offset, SLOT_BYTES), longest = source.bytes;
        size_t width = (chunk + self->size * LINE - 1) / (self->size * LINE) * LINE, own = self->rank * width;
        copy(slot_to_write(self), source.address + offset, chunk);
        Status status = offset ? pass_barrier(call) : pass_first_barrier(call, &longest);
        if (status != DONE) return status;
        reduce_slots(call, slot_to_write(self), own, window(chunk, own, width));
        if ((status = pass_barrier(call)) != DONE) return status;
        bool decided = offset + chunk == source.bytes;
        if (!decided) keep(call, target + offset, SLOT_BYTES);
        char *out = (decided || !call->scratch ? target : call->scratch) + offset;
        for (int rank = 0; rank < self->size; rank++)
            copy(out + rank * width, slot_to_read(self, rank), window(chunk, rank * width, width));
        if (!decided) continue;
        if (call->scratch) copy(target, call->scratch, offset);
        return DONE;
    }
}

static bool begin(Call *call) {
    if (call->segment->depth != fork_depth) PyErr_SetString(PyExc_RuntimeError, "a forked child cannot use its parent's group");
    else if (call->label_bytes > LABEL_BYTES) PyErr_SetString(PyExc_ValueError, "the label is too long");
    else call->thread = PyEval_SaveThread();
    return call->thread;
}

static PyObject *finish(Call *call, Status status) {
    PyEval_RestoreThread(call->thread);
    return status == RAISED ? NULL : PyLong_FromLong(status);
}

/* Reads a list of (address, bytes), which must have one of two lengths. Returns that length, or 0. */
static int parse_spans(PyObject *list, Span *spans, int either, int or_else) {
    Py_ssize_t count = PyList_Size(list);
    if (count != either && count != or_else) {
        if (count >= 0) PyErr_SetString(PyExc_ValueError, "wrong number of spans");
        return 0;
    }
    for (int index = 0; index < count; index++) {
        unsigned long long address, bytes;
        if (!PyArg_Parse(PyList_GetItem(list, index), "(KK)", &address, &bytes)) return 0;
        spans[index] = (Span){(char *)(uintptr_t)address, bytes};
    }
    return (int)count;
}

static PyObject *segment_move(PyObject *object, PyObject *arguments) {
    Call call = {.segment = (Segment *)object};
    PyObject *source_list, *target_list;
    unsigned long long scratch;
    int kernel, size = call.segment->size;
    if (!PyArg_ParseTuple(arguments, "Ky#dOOKii", &call.sequence, &call.label, &call.label_bytes, &call.deadline,
                          &source_list, &target_list, &scratch, &kernel, &call.divisor))
        return NULL;
    if (kernel >= 0 && !(call.kernel = find_kernel(kernel))) return NULL;
    call.scratch = (char *)(uintptr_t)scratch;
    Span sources[MAX_RANKS], targets[MAX_RANKS];
    int lanes = parse_spans(source_list, sources, 1, size), outputs = call.kernel ? 1 : size;
    if (!lanes || !parse_spans(target_list, targets, outputs, outputs) || !begin(&call)) return NULL;
    return finish(&call, move(&call, sources, lanes, targets));
}

static PyObject *segment_all_reduce(PyObject *object, PyObject *arguments) {
    Call call = {.segment = (Segment *)object};
    unsigned long long from, to, bytes, scratch;
    int kernel;
    if (!PyArg_ParseTuple(arguments, "Ky#dKKKKii", &call.sequence, &call.label, &call.label_bytes, &call.deadline, &from,
                          &to, &bytes, &scratch, &kernel, &call.divisor))
        return NULL;
    call.scratch = (char *)(uintptr_t)scratch;
    if (!(call.kernel = find_kernel(kernel)) || !begin(&call)) return NULL;
    Span source = {(char *)(uintptr_t)from, bytes}, target = {(char *)(uintptr_t)to, bytes};
    if (from == to && scratch % LINE == 0) call.originals = call.scratch, call.scratch = NULL;
    bool in_parts = call.segment->size > 2 && bytes > TWO_STEP_BYTES;
    Status status = in_parts ? reduce_in_parts(&call, source, target.address) : move(&call, &source, 1, &target);
#ifdef __SSE2__
    if (call.kept) _mm_sfence();
#endif
    if (status != DONE) copy(target.address, call.originals, call.kept);
    return finish(&call, status);
}

static PyObject *segment_header(PyObject *object, PyObject *argument) {
    Segment *self = (Segment *)object;
    long rank = PyLong_AsLong(argument);
    if (rank < 0 || rank >= self->size) return PyErr_Format(PyExc_IndexError, "no such rank");
    const Header *found = header(self, (int)rank, self->barriers - 1);
    return Py_BuildValue("Ky#", (unsigned long long)found->sequence, found->label,
                         (Py_ssize_t)least(found->label_bytes, LABEL_BYTES));
}

static PyObject *segment_close(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Segment *self = (Segment *)object;
    if (self->depth == fork_depth) close_barrier(self);
    Py_RETURN_NONE;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int descriptor, rank, size;
    struct stat file;
    if (!PyArg_ParseTuple(arguments, "iii", &descriptor, &rank, &size)) return NULL;
    if (fstat(descriptor, &file)) return PyErr_SetFromErrno(PyExc_OSError);
    if (rank < 0 || rank >= size || size > MAX_RANKS || (size_t)file.st_size != total_bytes(size))
        return PyErr_Format(PyExc_ValueError, "this file is no segment for rank %d of %d", rank, size);
    char *base = mmap(NULL, total_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (base == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    madvise(base, total_bytes(size), MADV_DONTFORK); /* or a data loader's workers would keep it alive */
    Segment *self = (Segment *)PyType_GenericAlloc(type, 0);
    if (!self) {
        munmap(base, total_bytes(size));
        return NULL;
    }
    self->base = base, self->rank = rank, self->size = size, self->depth = fork_depth;
    return (PyObject *)self;
}

static void segment_free(PyObject *object) {
    Segment *self = (Segment *)object;
    if (self->depth == fork_depth) munmap(self->base, total_bytes(self->size));
    free_object(object);
}

PyObject *segment_bytes(PyObject *Py_UNUSED(module), PyObject *ranks) {
    long size = PyLong_AsLong(ranks);
    if (size < 1 || size > MAX_RANKS) return PyErr_Format(PyExc_ValueError, "a segment holds 1 to %d ranks", MAX_RANKS);
    return PyLong_FromSize_t(total_bytes((int)size));
}

static PyMethodDef methods[] = {
    {"move", segment_move, METH_VARARGS, NULL},
    {"all_reduce", segment_all_reduce, METH_VARARGS, NULL},
    {"header", segment_header, METH_O, NULL},
    {"close", segment_close, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, segment_new}, {Py_tp_dealloc, segment_free}, {Py_tp_methods, methods}, {0}};

PyType_Spec segment_spec = {"smalti.distributed._native.Segment", sizeof(Segment), 0, Py_TPFLAGS_DEFAULT, slots};
