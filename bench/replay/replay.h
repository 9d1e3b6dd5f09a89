/* Replaying a trace through any allocator. bench/suite/allocators.py is the other side of this. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

#define REPLAY_API __attribute__((visibility("default")))

enum { REPLAY_ALLOCATE, REPLAY_FREE, REPLAY_STEP, REPLAY_STREAMS = 32 };

/* A slot stands for a block, and is used again once that is freed. */
typedef struct {
    int64_t size;
    uint16_t kind, stream;
    uint32_t slot;
} replay_operation;

typedef struct {
    const replay_operation *operations;
    size_t count, slots;
    size_t set_up; /* leading operations that replay_time plays once, and does not time */
    void *(*allocate)(size_t size, int device, CUstream stream);
    void (*release)(void *block, size_t size, int device, CUstream stream);
    CUstream (*stream_for)(int number); /* NULL for streams made by the driver */
} replay_plan;

/* Starts the driver. If `capacity` is not 0, takes all of the GPU but that much. */
REPLAY_API bool replay_start(size_t capacity);

/* Fills `samples` with pairs of live and held bytes, each the peak of its stretch of the trace,
 * and `steps` with triples of the simulator's counts at each step's end and at the trace's: driver
 * calls, handles mapped and unmapped, and modelled nanoseconds. Returns whether the trace
 * completed. */
REPLAY_API bool replay_memory(const replay_plan *plan, int64_t *samples, size_t sample_count,
                              int64_t *steps);

/* Each thread replays the whole trace on streams of its own: once to warm up, once for the mean
 * of a pair of calls, and once timing each call. `nanoseconds` gets that mean, and the median and
 * 99th percentile of a call. The simulator's own time is left out. */
REPLAY_API bool replay_time(const replay_plan *plan, int threads, double nanoseconds[3]);
