/* What CUDA calls back for a graph that holds NCCL's operations. Its threads must not wait for the GIL. */
#include "native.h"

#include <stdatomic.h>

enum { NCCL_SUCCESS = 0, NCCL_IN_PROGRESS = 7 };

/* As in gpu/graphs.py. */
typedef struct {
    _Atomic int64_t releases, is_ended, is_queuing;
    void *communicator;
    int (*ask)(void *communicator, int *state);
} Guard;

typedef struct {
    void (*function)(void *);
    void *data;
    Guard *guard;
} HostNode;

void release_guard(void *guard) { ((Guard *)guard)->releases++; }

void run_guarded(void *argument) {
    HostNode *node = argument;
    Guard *guard = node->guard;
    int state = NCCL_SUCCESS;
    if (guard->is_ended) return;
    if (!guard->is_queuing) guard->ask(guard->communicator, &state); /* which could finish another thread's call */
    if (state == NCCL_SUCCESS || state == NCCL_IN_PROGRESS) node->function(node->data);
}
