#include "allocator/migration.h"

#include "allocator/backing.h"
#include "allocator/device.h"
#include "allocator/homes.h"
#include "allocator/pages.h"
#include "allocator/retire.h"
#include "allocator/trim.h"
#include "allocator/vacancy.h"

/* Free pages lie at other addresses, so they are traded for new memory. May release the lock. */
static pageweave_status make_room(pw_device *device, size_t bytes) {
    if (pw_room_for(device, bytes, device->headroom) != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        return PAGEWEAVE_OK;
    size_t most =
        pw_min(device->ceiling, pw_saturating_sub(device->limit, device->reserved_elsewhere));
    return pw_trim(device, pw_saturating_sub(pw_min(most, pw_reserved(device)), bytes));
}

static pageweave_status move_in(pw_device *device, pw_home *home, pw_block *block, unsigned flags) {
    if (!home->blocks && !(flags & (PW_ON_HOST | PW_WITHOUT_WAITING)))
        PW_TRY(make_room(device, home->size));
    pw_home_await(device, home);
    if (!home->backing.page.created)
        PW_TRY(pw_backing_create(device, home, flags & PW_ON_HOST));
    home->needs_repair |= !home->blocks;
    PW_TRY(pw_home_repair(device, home));
    pw_home_admit(device, home, block);
    return PAGEWEAVE_OK;
}

static pageweave_status place(pw_device *device, pw_block *block, unsigned flags) {
    pw_home *home = block->address ? pw_home_at(device, block->address) : NULL;
    if (home) {
        home->references++;
    } else {
        PW_TRY(pw_home_open(device, block->size, &home));
        block->address = home->start;
        block->size = home->size;
    }
    pageweave_status status = move_in(device, home, block, flags);
    pw_home_unref(device, home);
    return status;
}

PW_OFF_PATH pageweave_status pw_place_in_home(pw_device *device, pw_block *block, unsigned flags) {
    if (!block->address && block->size > device->limit)
        return PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
    PW_TRY(pw_context_enter(device->context));
    pageweave_status status = place(device, block, flags);
    pw_context_leave();
    return status;
}

pageweave_status pw_address_reserve(pw_device *device, size_t size, pw_home_use use,
                                    uintptr_t *address, bool *is_fresh) {
    PW_TRY(pw_context_enter(device->context));
    pw_lock(&device->lock);
    pageweave_status status = pw_homes_reserve(device, size, use, address);
    *is_fresh = status == PAGEWEAVE_OK && pw_home_at(device, *address)->was_fresh;
    pw_unlock(&device->lock);
    pw_context_leave();
    return status;
}

void pw_address_release(pw_device *device, uintptr_t address) {
    pw_lock(&device->lock);
    pw_home *home = pw_home_at(device, address);
    PW_CHECK(home && home->range);
    pw_home_unref(device, home);
    pw_unlock(&device->lock);
}

/* A home that only its opener knows, with memory mapped. Even after a failure it may be open. */
static pageweave_status open_scratch(pw_device *device, size_t size, bool on_host,
                                     pw_home **scratch) {
    PW_TRY(pw_home_open(device, size, scratch));
    (*scratch)->is_migrating = true;
    PW_TRY(pw_backing_create(device, *scratch, on_host));
    return pw_backing_map(device, *scratch);
}

static void close_scratch(pw_device *device, pw_home *scratch) {
    if (!scratch)
        return;
    scratch->is_migrating = false;
    pw_home_unref(device, scratch);
}

/* A copy that was queued is over when this returns, unless the GPU can no longer be waited for. */
static pageweave_status finish(pw_device *device, CUstream stream, pageweave_status queued) {
    pw_unlock(&device->lock);
    pageweave_status status = PW_WAIT(stream_synchronize, stream);
    if (status != PAGEWEAVE_OK)
        status = pw_context_synchronize(device->context);
    pw_lock(&device->lock);
    return queued == PAGEWEAVE_OK ? status : queued;
}

/* Makes each kind of call that a migration makes. */
static pageweave_status try_host_pages(pw_device *device, CUstream stream, pw_home **trial) {
    PW_TRY(open_scratch(device, 1, true, trial));
    uintptr_t first = (*trial)->start, second = first + PW_ALIGNMENT;
    uint64_t written = ~(uint64_t)first, read = 0;
    pageweave_status status = PW_CALL(copy_to_device, first, &written, sizeof written, stream);
    if (status == PAGEWEAVE_OK)
        status = PW_CALL(copy_on_device, second, first, sizeof written, stream);
    PW_TRY(finish(device, stream, status));
    PW_TRY(pw_forbid_writes(device, first, (*trial)->size));
    PW_TRY(finish(device, stream, PW_CALL(copy_to_host, &read, second, sizeof read, stream)));
    return read == written ? PAGEWEAVE_OK
                           : PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "they did not keep their data");
}

bool pw_has_host_pages(pw_device *device, CUstream stream) {
    if (!device->options->host_pages || device->homes.host_pages != PW_UNPROBED)
        return device->homes.host_pages == PW_WORKS;
    pw_home *trial = NULL;
    pw_lock(&device->lock);
    pageweave_status status = try_host_pages(device, stream, &trial);
    close_scratch(device, trial);
    pw_unlock(&device->lock);
    /* A lack of memory may pass. */
    if (status == PAGEWEAVE_OK || status == PAGEWEAVE_DRIVER_ERROR)
        device->homes.host_pages = status == PAGEWEAVE_OK ? PW_WORKS : PW_DOES_NOT_WORK;
    if (status == PAGEWEAVE_DRIVER_ERROR)
        PW_SAY_ONCE("GPU %d cannot map host pages (%s), so tensors whose addresses have been taken "
                    "stay on it",
                    device->context->ordinal, pageweave_last_error());
    return status == PAGEWEAVE_OK;
}

static pw_stretch stretch_of(const pw_home *home) {
    return home ? (pw_stretch){home->start, home->size} : (pw_stretch){0};
}

pw_block_state pw_block_state_of(const void *pointer) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    if (pw_block_lock(pointer, &device, &block) != PAGEWEAVE_OK)
        return (pw_block_state){0};
    const pw_home *home = block->home;
    size_t movable = home ? home->size : pw_whole_pages_of(device, block).size;
    pw_block_state state = {.on_gpu = pw_backed_size(block),
                            .stuck = pw_saturating_sub(block->size, movable),
                            .home = stretch_of(home),
                            .age = device->stats.last_serial - block->serial};
    pw_unlock(&device->lock);
    return state;
}

void pw_block_fix(const void *pointer, bool wired) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    if (pw_block_lock(pointer, &device, &block) != PAGEWEAVE_OK)
        return;
    pw_stretch pages = block->home || wired ? (pw_stretch){0} : pw_whole_pages_of(device, block);
    if (pages.size)
        pw_home_in_heap(device, block, pages);
    if (wired && !pw_home_forget(device, block))
        pw_home_wire(device, block);
    pw_unlock(&device->lock);
}

void pw_block_unfix(const void *pointer) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    if (pw_block_lock(pointer, &device, &block) != PAGEWEAVE_OK)
        return;
    pw_home_forget(device, block);
    pw_unlock(&device->lock);
}

pageweave_status pw_block_touch(const void *pointer) {
    pw_device *device = NULL;
    pw_block *block = NULL;
    if (pw_block_lock(pointer, &device, &block) != PAGEWEAVE_OK)
        return PAGEWEAVE_OK;
    pw_home *home = block->home;
    pageweave_status status = PAGEWEAVE_OK;
    if (home) {
        pw_home_await(device, home);
        pw_home_unlist(device, home);
        home->by_use.key = ++device->homes.clock;
        pw_home_list(device, home);
        status = pw_home_repair(device, home);
    }
    pw_unlock(&device->lock);
    return status;
}

static const pw_home *home_of(const pw_node *by_use) {
    return by_use ? PW_RECORD_OF(by_use, pw_home, by_use) : NULL;
}

pw_homes_survey pw_survey_homes(pw_device *device) {
    pw_lock(&device->lock);
    const pw_homes *homes = &device->homes;
    const pw_home *hottest = home_of(pw_tree_up_to(homes->on_host, UINT64_MAX, UINT64_MAX));
    pw_homes_survey survey = {.movable_bytes = homes->movable_bytes,
                              .coldest = stretch_of(home_of(pw_tree_first(homes->on_gpu))),
                              .hottest = stretch_of(hottest),
                              .hottest_was_used =
                                  hottest && hottest->by_use.key > hottest->migrated};
    pw_unlock(&device->lock);
    return survey;
}

/* The driver cannot replace a mapping in one step. The old memory is read-only during the copy, so
 * that a write which comes in spite of the caller's care faults, and is not silently lost. */
static pageweave_status copy_to_scratch(pw_device *device, pw_home *home, const pw_home *scratch,
                                        CUstream stream) {
    pw_unlock(&device->lock);
    pageweave_status status = pw_device_await_users(device);
    pw_lock(&device->lock);
    PW_TRY(status);
    home->needs_repair = true;
    PW_TRY(pw_forbid_writes(device, home->start, home->size));
    return finish(device, stream,
                  PW_CALL(copy_on_device, scratch->start, home->start, home->size, stream));
}

static pageweave_status migrate(pw_device *device, pw_home *home, bool to_host, CUstream stream,
                                pw_home **scratch) {
    PW_TRY(pw_home_repair(device, home));
    PW_TRY(home->range ? PAGEWEAVE_OK : pw_prepare_to_vacate(device, home->blocks));
    PW_TRY(to_host ? PAGEWEAVE_OK : make_room(device, home->size));
    PW_TRY(open_scratch(device, home->size, to_host, scratch));
    PW_TRY(copy_to_scratch(device, home, *scratch, stream));
    PW_TRY(pw_backing_unmap(device, *scratch));
    PW_TRY(pw_backing_unmap(device, home));
    pw_backing old = home->backing;
    home->backing = (*scratch)->backing;
    (*scratch)->backing = old;
    home->migrated = device->homes.clock;
    pw_home_recount(device, home);
    return PAGEWEAVE_OK;
}

pageweave_status pw_home_migrate(pw_device *device, uintptr_t start, bool to_host,
                                 CUstream stream) {
    pw_lock(&device->lock);
    pw_home *home = pw_home_at(device, start), *scratch = NULL;
    pageweave_status status = PAGEWEAVE_OK;
    if (home && home->blocks && !home->is_migrating && home->backing.on_host != to_host &&
        !(to_host && home->wired)) {
        pw_home_unlist(device, home);
        home->is_migrating = true;
        status = migrate(device, home, to_host, stream, &scratch);
        /* Code that has the address will use it without asking, so this is tried twice. */
        pageweave_status repaired = pw_home_repair(device, home);
        if (repaired != PAGEWEAVE_OK)
            repaired = pw_home_repair(device, home);
        /* Whatever the driver calls that failure, it must not pass for a lack of room. */
        status = repaired == PAGEWEAVE_OK ? status : PAGEWEAVE_DRIVER_ERROR;
        home->is_migrating = false;
        pw_home_list(device, home);
        close_scratch(device, scratch);
        pw_retire_from_homes(device);
    }
    pw_unlock(&device->lock);
    return status;
}
