#include "bindings/c/account.h"

#include "allocator/backing.h"
#include "allocator/blocks.h"
#include "allocator/device.h"
#include "allocator/live.h"
#include "bindings/c/neighbours.h"
#include "offload/host/machine.h"
#include "offload/host/overflow.h"
#include "offload/residency/manager.h"

static struct { atomic_size_t bytes, pooled; } declared[PW_TENSOR_KINDS];

const char *pageweave_kind_name(pageweave_kind kind) {
    static const char *const names[PAGEWEAVE_KINDS] = {
        "weights",     "gradients", "optimizer state", "activations",     "KV cache",
        "temporaries", "cache",     "runtime",         "other processes", "free"};
    return (unsigned)kind < PAGEWEAVE_KINDS ? names[kind] : NULL;
}

static pageweave_status check_label(pageweave_kind kind) {
    PW_REFUSE_IN_CHILD();
    return (unsigned)kind < PW_TENSOR_KINDS
               ? PAGEWEAVE_OK
               : PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "no tensor is of kind %d", (int)kind);
}

pageweave_status pageweave_label(const void *pointer, pageweave_kind kind) {
    PW_TRY(check_label(kind));
    pageweave_status status = pw_block_label(pointer, kind);
    return status != PAGEWEAVE_OK && pw_overflow_label(pointer, kind) ? PAGEWEAVE_OK : status;
}

pageweave_status pageweave_buffer_label(pageweave_buffer *buffer, pageweave_kind kind) {
    PW_TRY(check_label(kind));
    buffer->use = kind;
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_label_host(pageweave_kind kind, size_t bytes, size_t pooled) {
    PW_TRY(check_label(kind));
    declared[kind].bytes = bytes;
    declared[kind].pooled = pw_min(pooled, bytes);
    return PAGEWEAVE_OK;
}

/* Returns what is reserved. */
static size_t tally_blocks(pw_device *device, pw_account *account) {
    size_t in_use = 0;
    pw_lock(&device->lock);
    for (const pw_block *block = NULL; (block = pw_live_next(&device->live, block));) {
        account->bytes[block->kind] += pw_backed_size(block);
        in_use += pw_backed_size(block);
        account->largest = pw_max(account->largest, block->size);
    }
    size_t reserved = pw_reserved(device);
    pw_unlock(&device->lock);
    account->bytes[PAGEWEAVE_CACHE] = pw_saturating_sub(reserved, in_use);
    return reserved;
}

pw_account pw_device_account(int ordinal) {
    pw_account account = {0};
    pw_device *device = pw_device_peek(ordinal);
    if (!device)
        return account;
    size_t *bytes = account.bytes, reserved = tally_blocks(device, &account), driver_free = 0;
    if (pw_context_enter(device->context) == PAGEWEAVE_OK) {
        pw_driver.memory_info(&driver_free, &(size_t){0});
        pw_context_leave();
    }
    account.total = device->total;
    bytes[PAGEWEAVE_UNUSED] = pw_min(driver_free, pw_saturating_sub(account.total, reserved));
    size_t outside = pw_saturating_sub(account.total, reserved + bytes[PAGEWEAVE_UNUSED]);
    bytes[PAGEWEAVE_OTHER_PROCESSES] =
        pw_min(outside, pw_name_other_processes(ordinal, &(pw_writer){0}));
    bytes[PAGEWEAVE_RUNTIME] = outside - bytes[PAGEWEAVE_OTHER_PROCESSES];
    return account;
}

static pw_whereabouts tally_all_buffers(void) {
    pw_whereabouts buffers = {0};
    for (int ordinal = 0; ordinal < PW_MAX_DEVICES; ordinal++)
        pw_tally_buffers(ordinal, &buffers);
    return buffers;
}

/* Adds the tensors that lie in the host pool, and returns their sum. */
static size_t tally_pool(const pageweave_host_stats *pool, size_t *bytes) {
    pageweave_offload_stats store;
    pageweave_get_offload_stats(&store, sizeof store);
    pw_whereabouts buffers = tally_all_buffers();
    size_t evicted = 0, others = pw_overflow_tally(bytes);
    for (int kind = 0; kind < PW_TENSOR_KINDS; kind++) {
        bytes[kind] += buffers.evicted[kind];
        evicted += buffers.evicted[kind];
        others += declared[kind].pooled;
    }
    /* Copies that belong to no buffer, and blocks that nobody has claimed. */
    size_t plain = pw_saturating_sub((size_t)store.stored_bytes.current, evicted + buffers.spare);
    size_t unclaimed =
        pw_saturating_sub((size_t)(pool->live_bytes.current - store.pinned_bytes.current -
                                   store.pageable_bytes.current),
                          others);
    bytes[PAGEWEAVE_ACTIVATIONS] += plain;
    bytes[PAGEWEAVE_TEMPORARIES] += unclaimed;
    return evicted + plain + others + unclaimed;
}

/* Adds the tensors that lie in host pages. */
static void tally_host_pages(size_t *bytes) {
    size_t spare = pw_host_page_bytes();
    pw_device *device = NULL;
    for (int ordinal = 0; spare && (device = pw_device_next(&ordinal));) {
        pw_lock(&device->lock);
        for (const pw_block *block = NULL; (block = pw_live_next(&device->live, block));) {
            bytes[block->kind] += block->on_host;
            spare = pw_saturating_sub(spare, block->on_host);
        }
        pw_unlock(&device->lock);
    }
    bytes[PAGEWEAVE_CACHE] += spare;
}

pw_account pw_host_account(void) {
    pw_account account = {0};
    if (pw_forked)
        return account;
    pageweave_host_stats pool;
    pageweave_get_host_stats(&pool, sizeof pool);
    size_t *bytes = account.bytes, pageable = (size_t)pool.pageable_bytes.current, unpooled = 0;
    size_t reserved = (size_t)pool.pinned_bytes.current + pageable;
    bytes[PAGEWEAVE_CACHE] = pw_saturating_sub(reserved, tally_pool(&pool, bytes));
    tally_host_pages(bytes);
    reserved += pw_host_page_bytes();
    for (int kind = 0; kind < PW_TENSOR_KINDS; kind++) {
        size_t own = declared[kind].bytes;
        bytes[kind] += own;
        account.declared += own;
        unpooled += pw_saturating_sub(own, declared[kind].pooled);
    }
    pw_ram ram = pw_survey_ram();
    bytes[PAGEWEAVE_RUNTIME] = pw_saturating_sub(ram.anonymous, pageable + unpooled);
    size_t left = pw_saturating_sub(ram.total, reserved + unpooled + bytes[PAGEWEAVE_RUNTIME]);
    bytes[PAGEWEAVE_UNUSED] = pw_min(left, ram.available);
    bytes[PAGEWEAVE_OTHER_PROCESSES] = left - bytes[PAGEWEAVE_UNUSED];
    account.total = ram.total;
    return account;
}

pw_account pw_disk_account(void) {
    pageweave_offload_stats offload;
    pageweave_get_offload_stats(&offload, sizeof offload);
    pw_account account = {.total = (size_t)offload.disk_limit};
    if (!account.total)
        return account;
    pw_whereabouts buffers = tally_all_buffers();
    /* Another thread may move buffers between the two readings, and the sum must hold anyway. */
    size_t *bytes = account.bytes, left = pw_min((size_t)offload.disk_bytes.current, account.total);
    bytes[PAGEWEAVE_UNUSED] = account.total - left;
    buffers.on_disk[PAGEWEAVE_CACHE] = buffers.spare_on_disk;
    for (int kind = 0; kind <= PAGEWEAVE_CACHE; kind++) {
        bytes[kind] = pw_min(buffers.on_disk[kind], left);
        left -= bytes[kind];
    }
    /* Copies that belong to no buffer. */
    bytes[PAGEWEAVE_ACTIVATIONS] += left;
    return account;
}

void pageweave_get_account(int place, size_t *bytes, size_t count) {
    pw_account account = place == PAGEWEAVE_HOST   ? pw_host_account()
                         : place == PAGEWEAVE_DISK ? pw_disk_account()
                                                   : pw_device_account(place);
    pw_copy_stats(bytes, count * sizeof *bytes, account.bytes, sizeof account.bytes);
}

void pw_write_account(pw_writer *out, const size_t *bytes) {
    for (pageweave_kind kind = 0; kind < PAGEWEAVE_UNUSED; kind++) {
        bool with_runtime = kind == PAGEWEAVE_OTHER_PROCESSES && !bytes[PAGEWEAVE_RUNTIME];
        if (bytes[kind])
            pw_write(out, "%s%s %s, ", with_runtime ? "runtime and " : "",
                     pageweave_kind_name(kind), PW_SIZE(bytes[kind]));
    }
    pw_write(out, "free %s", PW_SIZE(bytes[PAGEWEAVE_UNUSED]));
}
