/* Opening GPUs, and finding the open ones. */
#pragma once

#include "allocator/types.h"

/* Opens the GPU on first use. GPUs are never closed. */
pageweave_status pw_device_get(int ordinal, pw_device **device);

/* NULL unless it is open. */
pw_device *pw_device_peek(int ordinal);

/* The first open GPU from *ordinal on, leaving *ordinal just past it; NULL at the end. */
pw_device *pw_device_next(int *ordinal);

/* Finds a live block. If it succeeds, the lock of the block's GPU is held. */
pageweave_status pw_block_lock(const void *pointer, pw_device **device, pw_block **block);

/* For whoever decides what to evict. A GPU that is not open has allocated nothing. */
size_t pw_device_allocated(int ordinal);

/* The most that was allocated since the last call. */
size_t pw_device_take_peak(int ordinal);

/* The most that could be reserved now, within the limit and with headroom free. */
pageweave_status pw_device_budget(int ordinal, size_t *budget);

/* Waits for every stream that can reach its memory: its own, and its peers'. Hold no lock. */
pageweave_status pw_device_await_users(pw_device *device);
