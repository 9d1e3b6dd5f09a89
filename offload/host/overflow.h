/* The last resort: a block that lies whole in pinned host memory, which kernels reach over the
 * link. Its address is in use, so it never moves to the GPU. */
#pragma once

#include "allocator/types.h"

typedef struct {
    enum { PW_NOT_ASKED, PW_OVER_BUDGET, PW_NOT_PINNED, PW_NOT_ADDRESSABLE } reason;
    size_t in_use;
} pw_overflow_refusal;

/* The budget is for all GPUs together. A refusal gives PAGEWEAVE_OUT_OF_DEVICE_MEMORY, and sets
 * no last error. */
pageweave_status pw_overflow_allocate(pw_device *device, size_t size, size_t budget,
                                      CUstream stream, unsigned flags, void **pointer,
                                      pw_overflow_refusal *refusal);

/* The most that has overflowed at once. It takes no lock. */
size_t pw_overflow_peak(void);

size_t pw_overflow_in_use(void);

/* These two return false for any other pointer. */
bool pw_overflow_label(const void *pointer, pageweave_kind kind);
bool pw_overflow_describe(const void *pointer, pageweave_block_info *info);
pageweave_status pw_overflow_release(void *pointer);

/* Adds each block to the bytes of its kind, and returns their sum. */
size_t pw_overflow_tally(size_t *by_kind);
