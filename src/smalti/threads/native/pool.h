/* Spreads the blocks of a grid over the calling thread and a pool of helpers. Nothing here touches Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Runs blocks first to stop - 1 in `scratch`. Returns null, or what went wrong. */
typedef const char *Task(void **arguments, const int64_t grid[3], int64_t first, int64_t stop, char *scratch);

/* Returns when every block has run, or with the first failure once the blocks in progress have ended. */
const char *spread(Task *task, void **arguments, const int64_t grid[3], size_t scratch_bytes);

/* The most threads that one grid runs on, counting the caller. */
extern _Atomic int thread_limit;

/* If set, the calling thread asks this between blocks, ten times a second, whether to stop. */
extern bool (*is_interrupted)(void);

void prepare_pool(void);
