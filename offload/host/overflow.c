#include "offload/host/overflow.h"

#include "allocator/base/trace.h"
#include "allocator/device.h"
#include "offload/host/pool.h"

static pw_mutex lock = PW_MUTEX(PW_RANK_OVERFLOW);
static pw_table blocks; /* of pageweave_block_info */
static size_t in_use;   /* by all GPUs together */
static atomic_size_t peak;

static void count(const pageweave_block_info *info, const void *pointer, bool made) {
    pw_device *device = pw_device_peek(info->device);
    pw_lock(&device->lock);
    (made ? pw_count_up : pw_count_down)(&device->stats.overflow_blocks, 1);
    (made ? pw_count_up : pw_count_down)(&device->stats.overflow_bytes, info->size);
    if (device->options->trace[0])
        pw_trace(made ? 'a' : 'f', (uintptr_t)pointer, info->requested, info->device, info->stream);
    pw_unlock(&device->lock);
}

static pageweave_status charge(size_t size, size_t budget, pw_overflow_refusal *refusal) {
    pw_lock(&lock);
    *refusal = (pw_overflow_refusal){PW_OVER_BUDGET, in_use};
    bool fits = size <= pw_saturating_sub(budget, in_use);
    in_use += fits ? size : 0;
    pw_unlock(&lock);
    return fits ? PAGEWEAVE_OK : PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
}

static pageweave_status lease(size_t size, void **pointer, pw_overflow_refusal *refusal) {
    refusal->reason = PW_NOT_PINNED;
    PW_TRY(pw_host_allocate(PW_MUST_PIN, size, pointer));
    if (!*pointer)
        return PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
    refusal->reason = PW_NOT_ADDRESSABLE;
    return PAGEWEAVE_OK;
}

static pageweave_status adopt(const pw_device *device, void *pointer, pageweave_block_info info,
                              bool transient) {
    CUdeviceptr mapped = 0;
    PW_TRY(pw_context_enter(device->context));
    pageweave_status status = PW_CALL(host_device_pointer, &mapped, pointer, 0);
    pw_context_leave();
    PW_TRY(status);
    if (mapped != (uintptr_t)pointer)
        return PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
    /* The block may be freed while its stream still uses it. */
    PW_TRY(pw_host_record_stream(pointer, info.device, info.stream, transient));

    pageweave_block_info *record = malloc(sizeof *record);
    pw_lock(&lock);
    bool stored = record && pw_table_reserve(&blocks);
    if (stored) {
        *record = info;
        pw_table_add(&blocks, (uintptr_t)pointer, record);
        peak = pw_max(peak, in_use);
    }
    pw_unlock(&lock);
    if (!stored)
        free(record);
    return stored ? PAGEWEAVE_OK : PW_NO_METADATA();
}

static void refund(size_t size) {
    pw_lock(&lock);
    in_use -= size;
    pw_unlock(&lock);
}

pageweave_status pw_overflow_allocate(pw_device *device, size_t size, size_t budget,
                                      CUstream stream, unsigned flags, void **pointer,
                                      pw_overflow_refusal *refusal) {
    pageweave_block_info info = {.requested = size,
                                 .size =
                                     pw_round_up(pw_min(size, PW_LARGEST_REQUEST), PW_ALIGNMENT),
                                 .device = device->context->ordinal,
                                 .stream = pw_stream_canonical(stream),
                                 .overflowed = true,
                                 .kind = pw_kind_of_request(flags)};
    PW_TRY(charge(info.size, budget, refusal));
    pageweave_status status = lease(info.size, pointer, refusal);
    if (status == PAGEWEAVE_OK)
        status = adopt(device, *pointer, info, !(flags & PAGEWEAVE_PERMANENT_STREAM));
    if (status != PAGEWEAVE_OK) {
        pw_host_release(*pointer);
        *pointer = NULL;
        refund(info.size);
        return status;
    }
    count(&info, *pointer, true);
    PW_SAY_ONCE("GPU %d is full, so a tensor of %s lies in host memory, as overflow allows; work "
                "on such tensors is many times slower",
                info.device, PW_SIZE(size));
    return PAGEWEAVE_OK;
}

PW_OFF_PATH bool pw_overflow_describe(const void *pointer, pageweave_block_info *info) {
    pw_lock(&lock);
    const pageweave_block_info *found = pw_table_find(&blocks, (uintptr_t)pointer);
    if (found)
        *info = *found;
    pw_unlock(&lock);
    return found;
}

size_t pw_overflow_peak(void) { return peak; }

size_t pw_overflow_in_use(void) {
    pw_lock(&lock);
    size_t bytes = in_use;
    pw_unlock(&lock);
    return bytes;
}

bool pw_overflow_label(const void *pointer, pageweave_kind kind) {
    pw_lock(&lock);
    pageweave_block_info *found = pw_table_find(&blocks, (uintptr_t)pointer);
    if (found)
        found->kind = kind;
    pw_unlock(&lock);
    return found;
}

size_t pw_overflow_tally(size_t *by_kind) {
    size_t sum = 0;
    pw_lock(&lock);
    for (size_t at = 0; at < blocks.capacity; at++) {
        const pageweave_block_info *block = blocks.slots[at].record;
        if (block) {
            by_kind[block->kind] += block->size;
            sum += block->size;
        }
    }
    pw_unlock(&lock);
    return sum;
}

PW_OFF_PATH pageweave_status pw_overflow_release(void *pointer) {
    pw_lock(&lock);
    pageweave_block_info *info = pw_table_remove(&blocks, (uintptr_t)pointer);
    pw_unlock(&lock);
    if (!info)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "device pointer %p was freed twice", pointer);
    count(info, pointer, false);
    refund(info->size);
    free(info);
    return pw_host_release(pointer);
}
