/* The part of XLA's foreign function interface (xla/ffi/api/c_api.h) that the handlers use. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { XLA_MAJOR = 0, XLA_MINOR = 3 }; /* that of the oldest JAX that is supported */
enum { XLA_METADATA = 1, XLA_EXECUTE = 3, XLA_ARRAY = 1, XLA_INVALID_ARGUMENT = 3, XLA_FITS_COMMAND_BUFFERS = 1 };

#define XLA_HEADER \
    size_t struct_size; \
    struct XlaExtension *extensions

typedef struct { XLA_HEADER; int major, minor; } XlaVersion;
typedef struct { size_t struct_size; XlaVersion version; uint32_t traits; } XlaMetadata;
typedef struct XlaExtension { size_t struct_size; int type; struct XlaExtension *next; XlaMetadata *metadata; } XlaExtension;

typedef struct { XLA_HEADER; int dtype; void *data; int64_t rank; int64_t *shape; } XlaBuffer;
typedef struct { XLA_HEADER; int64_t count; int *types; XlaBuffer **items; } XlaBuffers;
typedef struct { int dtype; size_t count; int64_t *items; } XlaArray;
typedef struct { XLA_HEADER; int64_t count; int *types; void *names; XlaArray **items; } XlaAttributes;

typedef struct { XLA_HEADER; const char *message; int code; } XlaErrorCreate;
typedef struct { XLA_HEADER; void *error; } XlaErrorDestroy;
typedef struct { XLA_HEADER; void *context; void *stream; } XlaStreamGet;
typedef struct { XLA_HEADER; void *context; int32_t ordinal; } XlaOrdinalGet;
typedef struct { XLA_HEADER; void *context; size_t bytes, alignment; void *data; } XlaAllocate;
typedef struct { XLA_HEADER; void *context; size_t bytes; void *data; } XlaFree;

typedef struct {
    XLA_HEADER;
    XlaVersion version;
    void *internal;
    void *(*create_error)(XlaErrorCreate *);
    void *error_message;
    void (*destroy_error)(XlaErrorDestroy *);
    void *register_handler;
    void *(*get_stream)(XlaStreamGet *);
    void *types_and_state[4];
    void *(*allocate)(XlaAllocate *);
    void *(*free)(XlaFree *);
    void *threads_futures_and_run_id[6];
    void *(*get_ordinal)(XlaOrdinalGet *);
} XlaApi;

typedef struct {
    XLA_HEADER;
    const XlaApi *api;
    void *context;
    int stage;
    XlaBuffers operands, results;
    XlaAttributes attributes;
} XlaFrame;
