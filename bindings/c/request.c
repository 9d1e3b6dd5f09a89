/* A request for GPU memory, and what is tried when the GPU cannot serve it. */
#include "allocator/backing.h"
#include "allocator/blocks.h"
#include "allocator/device.h"
#include "bindings/c/shortage.h"
#include "bindings/c/verbose.h"
#include "offload/copy/store.h"
#include "offload/host/overflow.h"
#include "offload/host/pool.h"
#include "offload/residency/reclaim.h"

typedef struct {
    pw_device *device;
    size_t size;
    CUstream stream;
    unsigned flags;
    void **pointer;
} request;

/* Set before the first allocation, and then only read. */
static pageweave_binding binding;

void pageweave_set_binding(const pageweave_binding *given, size_t size) {
    pw_copy_stats(&binding, sizeof binding, given, size);
    if (size > sizeof binding)
        pw_say("pageweave_set_binding ignores every callback but free_cached and is_trial; "
               "pageweave_get_shortage has the facts of an error");
}

static bool is_trial(void) { return binding.is_trial && binding.is_trial(); }

PW_OFF_PATH static pageweave_status on_gpu(const request *asked, unsigned more_flags) {
    return pw_block_allocate(asked->device, asked->size, asked->stream, asked->flags | more_flags,
                             asked->pointer);
}

static bool free_cached(int ordinal) {
    PW_ASSERT_UNLOCKED();
    return binding.free_cached && binding.free_cached(ordinal);
}

/* Follows an attempt with these flags that found the GPU full. */
static pageweave_status after_freeing(const request *asked, int ordinal, unsigned more_flags) {
    return free_cached(ordinal) ? on_gpu(asked, more_flags) : PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
}

static pageweave_status outside_headroom(const request *asked, int ordinal, bool spills) {
    pageweave_status status = after_freeing(asked, ordinal, PAGEWEAVE_OPTIONAL);
    while (spills && status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY &&
           asked->size <= asked->device->total) {
        size_t freed = 0;
        PW_TRY(pw_relieve_for_block(ordinal, asked->size, &freed));
        if (!freed)
            break;
        status = on_gpu(asked, PAGEWEAVE_OPTIONAL);
    }
    return status;
}

static size_t left_by_offload(void) {
    pageweave_offload_stats store = pw_store_stats();
    return pw_saturating_sub((size_t)store.host_limit, pw_host_page_bytes() +
                                                           (size_t)store.ring_bytes +
                                                           pw_reserved_in(store));
}

/* overflow:auto has what offload leaves of host_limit. */
static size_t overflow_budget(const request *asked) {
    if (asked->device->options->overflow != PW_AUTO)
        return asked->device->options->overflow;
    size_t wanted = pw_overflow_peak() + pw_min(asked->size, PW_LARGEST_REQUEST);
    if (left_by_offload() < wanted)
        pw_reclaim_idle();
    size_t needed = pw_overflow_in_use() + pw_min(asked->size, PW_LARGEST_REQUEST);
    if (left_by_offload() < needed && needed <= (size_t)pw_store_stats().host_limit)
        pw_reclaim(pw_saturating_sub(needed, left_by_offload()));
    return left_by_offload();
}

PW_OFF_PATH static pageweave_status relieve(const request *asked, int ordinal, bool spills) {
    bool overflows = asked->device->options->overflow;
    bool spares_headroom = spills || overflows;
    pageweave_status status =
        spares_headroom ? outside_headroom(asked, ordinal, spills) : PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
    if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        return status;

    pw_overflow_refusal refusal = {PW_NOT_ASKED, 0};
    if (overflows && !is_trial()) {
        status = pw_overflow_allocate(asked->device, asked->size, overflow_budget(asked),
                                      asked->stream, asked->flags, asked->pointer, &refusal);
        if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
            return status;
    }
    status = spares_headroom ? on_gpu(asked, 0) : after_freeing(asked, ordinal, 0);
    if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        return status;
    pw_lock(&asked->device->lock);
    asked->device->stats.failures++;
    pw_unlock(&asked->device->lock);
    /* Nobody reads a trial's error, and the facts are slow to gather. */
    if (is_trial())
        return PW_FAIL(status, "CUDA out of memory. GPU %d is full.", ordinal);
    return pw_out_of_memory((pw_failed_request){ordinal, asked->size, refusal, false});
}

PW_HOT_PATH pageweave_status pageweave_allocate(void **pointer, size_t size, int device,
                                                pageweave_stream stream, unsigned flags) {
    *pointer = NULL;
    if (!size)
        return PAGEWEAVE_OK;
    pw_device *target = NULL;
    pageweave_status status = pw_device_get(device, &target);
    if (status != PAGEWEAVE_OK)
        return status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY
                   ? pw_out_of_memory((pw_failed_request){.ordinal = device, .size = size})
                   : status;
    if (target->options->verbose.on || target->options->report[0])
        pw_start_reporting();
    /* Headroom goes last. A job that spills or overflows keeps the GPU full, and cuBLAS could
     * otherwise never make a handle for a new thread. */
    bool spills = pw_answers_shortages(device),
         spares_headroom = spills || target->options->overflow;
    status = pw_block_allocate(target, size, stream,
                               flags | (spares_headroom ? PAGEWEAVE_OPTIONAL : 0), pointer);
    if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY || flags & PAGEWEAVE_OPTIONAL)
        return status;
    return relieve(&(request){target, size, stream, flags, pointer}, device, spills);
}

static bool overflowed(pageweave_status on_gpu_status, const void *pointer,
                       pageweave_block_info *info) {
    return on_gpu_status == PAGEWEAVE_INVALID_ARGUMENT && pw_overflow_describe(pointer, info);
}

PW_HOT_PATH pageweave_status pageweave_release(void *pointer) {
    if (!pointer || pw_forked)
        return PAGEWEAVE_OK;
    pageweave_block_info info;
    pageweave_status status = pw_block_release(pointer);
    return overflowed(status, pointer, &info) ? pw_overflow_release(pointer) : status;
}

static pageweave_status record_stream(void *pointer, int stream_device, CUstream stream,
                                      bool transient) {
    if (!pointer)
        return PAGEWEAVE_OK;
    PW_REFUSE_IN_CHILD();
    pw_context *context = NULL;
    pageweave_block_info info;
    PW_TRY(pw_context_get(stream_device, &context));
    pageweave_status status = pw_block_record_stream(pointer, context, stream, transient);
    return overflowed(status, pointer, &info)
               ? pw_host_record_stream(pointer, stream_device, stream, transient)
               : status;
}

pageweave_status pageweave_record_stream(void *pointer, int stream_device,
                                         pageweave_stream stream) {
    return record_stream(pointer, stream_device, stream, false);
}

pageweave_status pageweave_record_transient_stream(void *pointer, int stream_device,
                                                   pageweave_stream stream) {
    return record_stream(pointer, stream_device, stream, true);
}

pageweave_status pageweave_describe(const void *pointer, pageweave_block_info *info, size_t size) {
    PW_REFUSE_IN_CHILD();
    pageweave_block_info found;
    pageweave_status status = pw_block_describe(pointer, &found);
    if (status != PAGEWEAVE_OK && !overflowed(status, pointer, &found))
        return status;
    pw_copy_stats(info, size, &found, sizeof found);
    return PAGEWEAVE_OK;
}
