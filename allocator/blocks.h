/* Blocks on the GPU. The public functions of these names add overflow to them. */
#pragma once

#include "allocator/types.h"

/* With PAGEWEAVE_OPTIONAL it leaves headroom free. Running out of the GPU sets no last error:
 * the caller decides what else to try and what to say. */
pageweave_status pw_block_allocate(pw_device *device, size_t size, CUstream stream, unsigned flags,
                                   void **pointer);

/* The same at an address from pw_address_reserve. See migration.h for more flags. */
pageweave_status pw_block_allocate_at(pw_device *device, uintptr_t address, size_t size,
                                      CUstream stream, unsigned flags, void **pointer);

/* Each gives PAGEWEAVE_INVALID_ARGUMENT for a pointer that is not a live block. */
pageweave_status pw_block_release(void *pointer);
pageweave_status pw_block_record_stream(void *pointer, pw_context *context, CUstream stream,
                                        bool transient);
pageweave_status pw_block_describe(const void *pointer, pageweave_block_info *info);
pageweave_status pw_block_label(const void *pointer, pageweave_kind kind);
