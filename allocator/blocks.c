/* A block's life: allocated, recorded on other streams, freed. */
#include "allocator/blocks.h"

#include "allocator/base/trace.h"
#include "allocator/device.h"
#include "allocator/place.h"
#include "allocator/retire.h"
#include "allocator/streams.h"
#include "allocator/trim.h"

static void trace(const pw_device *device, char operation, const pw_block *block) {
    if (device->options->trace[0])
        pw_trace(operation, block->address, block->requested, device->context->ordinal,
                 block->stream->handle);
}

static pageweave_status allocate(pw_device *device, pw_block *block) {
    pageweave_status status = pw_place(device, block);
    if (status != PAGEWEAVE_OK) {
        device->stats.failures++;
        block->stream->references--;
        pw_stock_put(&device->blocks, block);
        return status;
    }
    int size_class = pw_size_class(block);
    pw_class_up(device->stats.active_blocks, size_class, 1);
    pw_class_up(device->stats.active_bytes, size_class, block->size);
    /* Only now: placing may have let other threads use up an earlier reservation. */
    if (!pw_table_reserve(&device->live)) {
        block->tick = pw_stream_tick(device, block->stream);
        pw_retire(device, block);
        return PW_NO_METADATA();
    }
    pw_table_add(&device->live, block->address, block);
    pw_class_up(device->stats.blocks, size_class, 1);
    pw_class_up(device->stats.requested_bytes, size_class, block->requested);
    pw_class_up(device->stats.allocated_bytes, size_class, block->size);
    device->recent_peak = pw_max(device->recent_peak, pw_allocated(device));
    trace(device, 'a', block);
    return PAGEWEAVE_OK;
}

pageweave_status pw_block_allocate(pw_device *device, size_t size, CUstream stream, bool permanent,
                                   void **pointer) {
    pthread_mutex_lock(&device->lock);
    pw_stream *owner = pw_stock_reserve(&device->blocks, 1, sizeof(pw_block))
                           ? pw_stream_hold(device, stream, permanent)
                           : NULL;
    if (!owner) {
        pthread_mutex_unlock(&device->lock);
        return PW_NO_METADATA();
    }
    pw_block *block = pw_stock_take(&device->blocks);
    *block = (pw_block){.requested = size,
                        .size = pw_round_up(pw_min(size, PW_LARGEST_REQUEST), PW_ALIGNMENT),
                        .stream = owner};
    pageweave_status status = allocate(device, block);
    if (status == PAGEWEAVE_OK)
        *pointer = (void *)block->address;
    pthread_mutex_unlock(&device->lock);
    return status;
}

/* Finds the block's device and returns with that locked. */
static pageweave_status lock_owner(const void *pointer, pw_device **device, pw_block **block) {
    for (int ordinal = 0; (*device = pw_device_next(&ordinal));) {
        pthread_mutex_lock(&(*device)->lock);
        *block = pw_table_find(&(*device)->live, (uintptr_t)pointer);
        if (*block)
            return PAGEWEAVE_OK;
        pthread_mutex_unlock(&(*device)->lock);
    }
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                   "invalid device pointer %p: already freed, or not from pageweave", pointer);
}

pageweave_status pageweave_release(void *pointer) {
    if (!pointer || pw_forked)
        return PAGEWEAVE_OK;
    pw_device *device = NULL;
    pw_block *block = NULL;
    PW_TRY(lock_owner(pointer, &device, &block));

    pw_table_remove(&device->live, block->address);
    int size_class = pw_size_class(block);
    pw_class_down(device->stats.blocks, size_class, 1);
    pw_class_down(device->stats.requested_bytes, size_class, block->requested);
    pw_class_down(device->stats.allocated_bytes, size_class, block->size);
    trace(device, 'f', block);

    block->tick = pw_stream_tick(device, block->stream);
    if (block->uses.first)
        pw_pending_add(&device->pending, &block->uses);
    else
        pw_retire(device, block);
    if (pw_held(device) > device->ceiling)
        pw_trim_for_headroom(device);
    pthread_mutex_unlock(&device->lock);
    return PAGEWEAVE_OK;
}

void pageweave_free(void *pointer, size_t size, int device, pageweave_stream stream) {
    (void)size, (void)device, (void)stream; /* the block knows its own */
    if (pageweave_release(pointer) != PAGEWEAVE_OK) {
        pw_say("%s", pageweave_last_error());
        abort();
    }
}

pageweave_status pageweave_record_stream(void *pointer, int stream_device,
                                         pageweave_stream stream) {
    if (!pointer)
        return PAGEWEAVE_OK;
    PW_REFUSE_IN_CHILD();
    pw_context *context = NULL;
    pw_device *device = NULL;
    pw_block *block = NULL;
    PW_TRY(pw_context_get(stream_device, &context));
    PW_TRY(lock_owner(pointer, &device, &block));

    stream = pw_stream_canonical(stream);
    pageweave_status status = PAGEWEAVE_OK;
    if (context != device->context || stream != block->stream->handle || block->stream->thread)
        status = pw_uses_add(&block->uses, context, stream);
    pthread_mutex_unlock(&device->lock);
    return status;
}

pageweave_status pageweave_describe(const void *pointer, pageweave_block_info *info, size_t size) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    PW_TRY(lock_owner(pointer, &device, &block));
    pageweave_block_info found = {block->requested, block->size, device->context->ordinal,
                                  block->stream->handle};
    pthread_mutex_unlock(&device->lock);
    pw_copy_stats(info, size, &found, sizeof found);
    return PAGEWEAVE_OK;
}
