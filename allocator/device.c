#include "allocator/device.h"

#include "allocator/base/trace.h"
#include "allocator/gaps.h"
#include "allocator/live.h"
#include "allocator/probe.h"

static pw_mutex opening = PW_MUTEX(PW_RANK_DEVICE_START);
static pw_device *_Atomic devices[PW_MAX_DEVICES];
static atomic_int ordinals_used;

/* A job wastes some twenty pages that are partly used, and every page costs driver calls. With
 * about as many pages, a small GPU loses no larger a share than a large one. */
static size_t choose_page_size(const pw_device *device) {
    enum { FEWEST_PAGES = 2800 };
    size_t size = device->options->page_size;
    if (size == PW_AUTO) {
        size = 8 * PW_MIB;
        while (size > PW_SLAB_SIZE && device->limit / size < FEWEST_PAGES)
            size -= 2 * PW_MIB;
    }
    return device->granularity ? pw_round_up(size, device->granularity) : size;
}

/* More addresses than memory, so that a large block can find an unbroken gap. Paging needs
 * more again, for vacant blocks. */
static pageweave_status reserve_heap(pw_device *device) {
    size_t needed = pw_pages_for(device, device->limit);
    size_t count = needed * (device->ability == PW_STITCHING ? 2 : 4);
    if (device->options->offload == PAGEWEAVE_OFFLOAD_ALL)
        count += 4 * needed;
    /* A growing tensor's two versions are live together, so each is at most half of the GPU. */
    size_t side_pages = device->ability == PW_STITCHING ? needed / 2 + 2 : 0;
    count += PW_MAIN_ZONE * side_pages;
    device->pages = calloc(count, sizeof *device->pages);
    device->free_runs = calloc(count, sizeof *device->free_runs);
    if (!device->pages || !device->free_runs ||
        !pw_ranges_reserve(&device->ranges, (size_t)2 * PW_ZONES) ||
        !pw_directory_open(&device->directory, count * device->page_size, device->page_size))
        return PW_NO_METADATA();

    CUdeviceptr base = 0;
    while (PW_CALL(reserve, &base, count * device->page_size, device->granularity, 0, 0) !=
           PAGEWEAVE_OK) {
        count /= 2;
        side_pages = 0;
        if (count < needed) {
            pw_say("GPU %d has no addresses left for a heap (%s); running without stitching, so "
                   "memory can fragment",
                   device->context->ordinal, pageweave_last_error());
            device->ability = PW_SEGMENTS;
            return PAGEWEAVE_OK;
        }
    }
    device->page_count = count;
    pw_directory_place(&device->directory, base, count * device->page_size);
    device->common.directory = &device->directory;
    device->heap =
        pw_span_open(&device->ranges, &device->gaps, base, count * device->page_size, NULL);
    pw_gaps_divide(device, side_pages);
    return PAGEWEAVE_OK;
}

static pageweave_status set_up(pw_device *device) {
    const pw_options *options = device->options;
    size_t driver_free = 0;
    if (!pw_live_open(&device->live))
        return PW_NO_METADATA();
    PW_TRY(PW_CALL(memory_info, &driver_free, &device->total));
    if (options->vmm)
        PW_TRY(pw_probe(device, &device->granularity));

    device->limit = pw_min(device->total, options->device_limit);
    device->headroom =
        options->headroom != PW_AUTO ? options->headroom : pw_min(256 * PW_MIB, device->total / 16);
    device->ceiling = SIZE_MAX;
    device->page_size = choose_page_size(device);
    if (device->ability != PW_SEGMENTS)
        PW_TRY(reserve_heap(device));

    /* After the heap is laid out, since the fraction may be raised again. */
    pw_set_fraction(device, options->memory_fraction);

    device->stats.page_size = (int64_t)device->page_size;
    device->stats.stitching = device->ability == PW_STITCHING;
    if (options->verbose.on)
        pw_say("GPU %d: up to %s in pages of %s, stitching %s, headroom %s",
               device->context->ordinal, PW_SIZE(device->limit), PW_SIZE(device->page_size),
               device->stats.stitching ? "on" : "off", PW_SIZE(device->headroom));
    return PAGEWEAVE_OK;
}

static pageweave_status open_device(pw_context *context, const pw_options *options) {
    if (devices[context->ordinal])
        return PAGEWEAVE_OK;
    if (options->trace[0])
        PW_TRY(pw_trace_open(options->trace));
    pw_device *device = aligned_alloc(_Alignof(pw_device), sizeof *device);
    if (!device)
        return PW_NO_METADATA();
    *device = (pw_device){.context = context, .options = options};

    pageweave_status status = pw_context_enter(context);
    if (status == PAGEWEAVE_OK) {
        status = set_up(device);
        pw_context_leave();
    }
    if (status != PAGEWEAVE_OK) {
        free((void *)device->live.chains);
        free(device->pages);
        free(device->free_runs);
        pw_directory_close(&device->directory);
        free(device);
        return status;
    }
    device->lock = (pw_mutex)PW_POLLED_MUTEX(PW_RANK_DEVICE);
    devices[context->ordinal] = device;
    if (ordinals_used <= context->ordinal)
        ordinals_used = context->ordinal + 1;
    return PAGEWEAVE_OK;
}

PW_OFF_PATH static pageweave_status open_on_first_use(int ordinal, pw_device **device) {
    PW_REFUSE_IN_CHILD();
    const pw_options *options = NULL;
    pw_context *context = NULL;
    PW_TRY(pw_options_fix(&options));
    PW_TRY(pw_context_get(ordinal, &context));
    pw_lock(&opening);
    pageweave_status status = open_device(context, options);
    pw_unlock(&opening);
    *device = devices[ordinal];
    return status;
}

pageweave_status pw_device_get(int ordinal, pw_device **device) {
    *device = pw_device_peek(ordinal);
    return *device ? PAGEWEAVE_OK : open_on_first_use(ordinal, device);
}

pw_device *pw_device_peek(int ordinal) {
    return ordinal >= 0 && ordinal < PW_MAX_DEVICES && !pw_forked ? devices[ordinal] : NULL;
}

pw_device *pw_device_next(int *ordinal) {
    while (*ordinal < ordinals_used) {
        pw_device *device = pw_device_peek((*ordinal)++);
        if (device)
            return device;
    }
    return NULL;
}

pageweave_status pw_block_lock(const void *pointer, pw_device **device, pw_block **block) {
    for (int ordinal = 0; (*device = pw_device_next(&ordinal));) {
        pw_lock(&(*device)->lock);
        *block = pw_live_find(&(*device)->live, (uintptr_t)pointer);
        if (*block)
            return PAGEWEAVE_OK;
        pw_unlock(&(*device)->lock);
    }
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                   "invalid device pointer %p: already freed, or not from pageweave", pointer);
}

size_t pw_device_allocated(int ordinal) {
    pw_device *device = pw_device_peek(ordinal);
    if (!device)
        return 0;
    pw_lock(&device->lock);
    size_t allocated = pw_allocated(device);
    pw_unlock(&device->lock);
    return allocated;
}

size_t pw_device_take_peak(int ordinal) {
    pw_device *device = pw_device_peek(ordinal);
    if (!device)
        return 0;
    pw_lock(&device->lock);
    size_t peak = device->recent_peak;
    device->recent_peak = 0;
    pw_unlock(&device->lock);
    return peak;
}

pageweave_status pw_device_budget(int ordinal, size_t *budget) {
    pw_device *device = NULL;
    size_t driver_free = 0, total = 0;
    PW_TRY(pw_device_get(ordinal, &device));
    PW_TRY(pw_context_enter(device->context));
    pw_lock(&device->lock);
    pageweave_status status = PW_CALL(memory_info, &driver_free, &total);
    *budget = pw_min(pw_saturating_sub(pw_reserved(device) + driver_free, device->headroom),
                     pw_saturating_sub(device->limit, device->reserved_elsewhere));
    pw_unlock(&device->lock);
    pw_context_leave();
    return status;
}

pageweave_status pw_device_await_users(pw_device *device) {
    pw_lock(&device->lock);
    uint64_t peers = device->peers;
    pw_unlock(&device->lock);
    for (int ordinal = 0; ordinal < PW_MAX_DEVICES; ordinal++) {
        pw_context *context = NULL;
        if (ordinal == device->context->ordinal || (peers >> ordinal & 1)) {
            PW_TRY(pw_context_get(ordinal, &context));
            PW_TRY(pw_context_synchronize(context));
        }
    }
    return PAGEWEAVE_OK;
}
