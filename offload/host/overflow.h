/* The last resort: a block that lies whole in pinned host memory, which kernels reach over the
 * link. Its address is in use, so it never moves to the card. */
#pragma once

#include "allocator/types.h"

/* A refusal gives PAGEWEAVE_OUT_OF_DEVICE_MEMORY, and a last error that names the budget. */
pageweave_status pw_overflow_allocate(pw_device *device, size_t size, CUstream stream,
                                      bool transient, void **pointer);

/* Returns false for any other pointer. */
bool pw_overflow_describe(const void *pointer, pageweave_block_info *info);
pageweave_status pw_overflow_release(void *pointer);
