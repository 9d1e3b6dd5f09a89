/* A block's life: allocated, recorded on other streams, freed. */
#include "allocator/blocks.h"

#include "allocator/base/trace.h"
#include "allocator/device.h"
#include "allocator/exports.h"
#include "allocator/homes.h"
#include "allocator/live.h"
#include "allocator/migration.h"
#include "allocator/place.h"
#include "allocator/retire.h"
#include "allocator/streams.h"
#include "allocator/trim.h"

static void trace(const pw_device *device, char operation, const pw_block *block) {
    if (device->options->trace[0])
        pw_trace(operation, block->address, block->requested, device->context->ordinal,
                 block->stream->handle);
}

static void watch_growth(pw_growth *growth, const pw_block *made) {
    if (growth->newest && made->size <= growth->newest->size)
        return;
    growth->replaced = growth->newest;
    growth->newest = made;
}

static void watch_shrinking(pw_growth *growth, const pw_block *freed) {
    if (freed == growth->newest)
        *growth = (pw_growth){0};
    else if (freed == growth->replaced)
        *growth = (pw_growth){.newest = growth->newest, .replacements = growth->replacements + 1};
}

static pageweave_status allocate(pw_device *device, pw_block *block, unsigned flags) {
    PW_ASSERT_LOCKED(&device->lock);
    bool in_home =
        block->address || (flags & PAGEWEAVE_OWN_PAGES && device->ability != PW_SEGMENTS);
    pageweave_status status = in_home ? pw_place_in_home(device, block, flags)
                                      : pw_place(device, block, flags & PAGEWEAVE_OPTIONAL);
    if (status != PAGEWEAVE_OK) {
        block->stream->references--;
        pw_free_list_put(&device->blocks, block);
        return status;
    }
    int size_class = pw_size_class(block);
    pw_class_up(device->stats.active_blocks, size_class, 1);
    pw_class_up(device->stats.active_bytes, size_class, pw_backed_size(block));
    /* The next request with this handle may come from another stream. */
    if (block->stream->kind == PW_ANONYMOUS)
        status = pw_uses_add(&block->uses, device->context, block->stream->handle, true,
                             &device->pending, 1);
    if (status != PAGEWEAVE_OK) {
        block->epoch = pw_stream_epoch(device, block->stream);
        pw_retire(device, block);
        return status;
    }
    pw_live_add(&device->live, block);
    pw_class_up(device->stats.blocks, size_class, 1);
    pw_class_up(device->stats.requested_bytes, size_class, block->requested);
    pw_class_up(device->stats.allocated_bytes, size_class, pw_backed_size(block));
    device->recent_peak = pw_max(device->recent_peak, pw_allocated(device));
    block->serial = ++device->stats.last_serial;
    block->kind = pw_kind_of_request(flags);
    watch_growth(&device->growth, block);
    trace(device, 'a', block);
    return PAGEWEAVE_OK;
}

pageweave_status pw_block_allocate_at(pw_device *device, uintptr_t address, size_t size,
                                      CUstream stream, unsigned flags, void **pointer) {
    pw_lock(&device->lock);
    pw_stream *owner = pw_free_list_reserve(&device->blocks, 1, sizeof(pw_block))
                           ? pw_stream_hold(device, stream, flags & PAGEWEAVE_PERMANENT_STREAM)
                           : NULL;
    if (!owner) {
        pw_unlock(&device->lock);
        return PW_NO_METADATA();
    }
    pw_block *block = pw_free_list_take(&device->blocks);
    /* Copied, because a compound literal of this size is cleared by a slow string instruction. */
    static const pw_block blank;
    *block = blank;
    block->address = address;
    block->requested = size;
    block->size = pw_round_up(pw_min(size, PW_LARGEST_REQUEST), PW_ALIGNMENT);
    block->stream = owner;
    pageweave_status status = allocate(device, block, flags);
    if (status == PAGEWEAVE_OK)
        *pointer = (void *)block->address;
    if (status == PAGEWEAVE_OK && pw_reserved(device) > device->ceiling)
        pw_trim_for_headroom(device, true);
    pw_unlock(&device->lock);
    return status;
}

pageweave_status pw_block_allocate(pw_device *device, size_t size, CUstream stream, unsigned flags,
                                   void **pointer) {
    return pw_block_allocate_at(device, 0, size, stream, flags, pointer);
}

/* A home's memory serves no other block, so it goes back to the driver at once. What fails here is
 * tried again by the next trim. */
PW_OFF_PATH static void empty_homes(pw_device *device) {
    if (pw_context_enter(device->context) != PAGEWEAVE_OK)
        return;
    pw_streams_synchronize(device);
    pw_retire_finished(device, true);
    pw_retire_from_homes(device);
    pw_context_leave();
}

pageweave_status pw_block_release(void *pointer) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    PW_TRY(pw_block_lock(pointer, &device, &block));

    pw_live_remove(&device->live, block);
    int size_class = pw_size_class(block);
    pw_class_down(device->stats.blocks, size_class, 1);
    pw_class_down(device->stats.requested_bytes, size_class, block->requested);
    pw_class_down(device->stats.allocated_bytes, size_class, pw_backed_size(block));
    watch_shrinking(&device->growth, block);
    trace(device, 'f', block);
    if (block->exported)
        pw_export_end(device, block);

    block->epoch = pw_stream_epoch(device, block->stream);
    bool has_home = block->home && !pw_home_forget(device, block);
    if (block->uses.first)
        pw_pending_add(&device->pending, &block->uses);
    else
        pw_retire(device, block);
    if (has_home)
        empty_homes(device);
    if (pw_reserved(device) > device->ceiling)
        pw_trim_for_headroom(device, false);
    pw_unlock(&device->lock);
    return PAGEWEAVE_OK;
}

pageweave_status pw_block_record_stream(void *pointer, pw_context *context, CUstream stream,
                                        bool transient) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    PW_TRY(pw_block_lock(pointer, &device, &block));

    stream = pw_stream_canonical(stream);
    pageweave_status status = PAGEWEAVE_OK;
    if (context != device->context || stream != block->stream->handle ||
        block->stream->kind == PW_PER_THREAD)
        status = pw_uses_add(&block->uses, context, stream, transient, &device->pending, 1);
    pw_unlock(&device->lock);
    return status;
}

pageweave_status pw_block_describe(const void *pointer, pageweave_block_info *info) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    PW_TRY(pw_block_lock(pointer, &device, &block));
    *info = (pageweave_block_info){.requested = block->requested,
                                   .size = block->size,
                                   .device = device->context->ordinal,
                                   .stream = block->stream->handle,
                                   .serial = block->serial,
                                   .kind = block->kind};
    pw_unlock(&device->lock);
    return PAGEWEAVE_OK;
}

pageweave_status pw_block_label(const void *pointer, pageweave_kind kind) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    PW_TRY(pw_block_lock(pointer, &device, &block));
    block->kind = kind;
    pw_unlock(&device->lock);
    return PAGEWEAVE_OK;
}
