#include "offload/copy/host_slabs.h"

pw_mutex pw_store_lock = PW_POLLED_MUTEX(PW_RANK_STORE);
pw_host_slabs pw_slabs = {.left = PTHREAD_COND_INITIALIZER};

static pageweave_counter *reserved(const pw_channel *channels) {
    return channels ? &pw_slabs.stats.pinned_bytes : &pw_slabs.stats.pageable_bytes;
}

static pw_holes *holes_of(const pw_host_slab *slab) {
    return slab->is_draining ? &pw_slabs.draining : pw_holes_for(slab->channels);
}

static void enlist(pw_host_slab *added) {
    added->is_draining = false;
    pw_holes_give(&pw_slabs.records, holes_of(added), added->first, 0);
    added->next = pw_slabs.slabs;
    pw_slabs.slabs = added;
}

static void forget(pw_host_slab *gone) {
    pw_slabs.committed -= gone->size;
    pw_free_list_put(&pw_slabs.records, gone->first);
    free(gone);
}

bool pw_host_slabs_add(const pw_channel *channels, size_t size) {
    pw_host_slab *added = malloc(sizeof *added);
    if (!added || !pw_ranges_reserve(&pw_slabs.records, 1)) {
        free(added);
        return false;
    }
    *added = (pw_host_slab){
        .first = pw_free_list_take(&pw_slabs.records), .size = size, .channels = channels};
    void *memory = NULL;
    pw_slabs.committed += size;
    pw_unlock(&pw_store_lock);
    pw_host_allocate(channels ? PW_PIN_IF_ROOM : PW_UNPINNED, size, &memory);
    pw_lock(&pw_store_lock);
    *added->first = (pw_range){.start = (uintptr_t)memory, .size = size, .span = added};
    pw_count_up(reserved(channels), memory ? size : 0);
    (memory ? enlist : forget)(added);
    return memory;
}

/* Takes empty slabs out of use, until they hold `bytes`. */
static pw_host_slab *delist_empty(bool only_pageable, size_t bytes) {
    pw_host_slab *empty = NULL;
    for (pw_host_slab **link = &pw_slabs.slabs; *link && bytes;) {
        pw_host_slab *each = *link;
        if (each->stored || (only_pageable && each->channels)) {
            link = &each->next;
            continue;
        }
        *link = each->next;
        pw_holes_carve(&pw_slabs.records, each->first, each->first->start, each->size);
        bytes = pw_saturating_sub(bytes, each->size);
        pw_slabs.leaving += each->size;
        each->next = empty;
        empty = each;
    }
    return empty;
}

pageweave_status pw_await_direct_copies(const pw_channel *channels) {
    for (pw_direction each = 0; channels && each < PW_DIRECTIONS; each++) {
        PW_TRY(pw_context_enter(channels->context));
        CUstreamCaptureMode mode = pw_capture_relax();
        pageweave_status status = PW_WAIT(stream_synchronize, channels[each].direct);
        pw_capture_restore(mode);
        pw_context_leave();
        PW_TRY(status);
    }
    return PAGEWEAVE_OK;
}

static pageweave_status give_back(const pw_host_slab *empty) {
    PW_TRY(pw_await_direct_copies(empty->channels));
    return pw_host_release_idle((void *)empty->first->start);
}

pageweave_status pw_host_slabs_give_back(bool only_pageable, size_t bytes) {
    pageweave_status status = PAGEWEAVE_OK;
    for (pw_host_slab *empty = delist_empty(only_pageable, bytes), *next = NULL; empty;
         empty = next) {
        next = empty->next;
        pw_unlock(&pw_store_lock);
        if (status == PAGEWEAVE_OK)
            status = give_back(empty);
        pw_lock(&pw_store_lock);
        size_t gone = status == PAGEWEAVE_OK ? empty->size : 0;
        pw_count_down(reserved(empty->channels), gone);
        pw_slabs.leaving -= empty->size;
        (gone ? forget : enlist)(empty);
        pw_wake_all(&pw_slabs.left, &pw_store_lock);
    }
    return status;
}

pw_range *pw_pieces_take(const pw_channel *channels, size_t size) {
    pw_range *first = pw_holes_carve_pieces(&pw_slabs.records, pw_holes_for(channels), size);
    pw_count_up(&pw_slabs.stats.stored_bytes, size);
    for (const pw_range *piece = first; piece; piece = piece->next_piece)
        ((pw_host_slab *)piece->span)->stored += piece->size;
    return first;
}

void pw_piece_give(pw_range *piece) {
    pw_host_slab *slab = piece->span;
    slab->stored -= piece->size;
    pw_count_down(&pw_slabs.stats.stored_bytes, piece->size);
    pw_holes_give(&pw_slabs.records, holes_of(slab), piece, 0);
}

static void set_draining(pw_host_slab *slab, bool is_draining) {
    slab->is_draining = is_draining;
    for (pw_range *range = slab->first; range; range = range->after)
        if (range->holes)
            pw_holes_give(&pw_slabs.records, holes_of(slab), range, 0);
}

void pw_host_slab_drain(pw_host_slab *slab) { set_draining(slab, true); }

void pw_host_slabs_stop_draining(void) {
    for (pw_host_slab *each = pw_slabs.slabs; each; each = each->next)
        if (each->is_draining)
            set_draining(each, false);
}

pageweave_status pw_host_slabs_validate(void) {
    const pageweave_offload_stats *stats = &pw_slabs.stats;
    size_t taken = 0, total = 0;
    for (const pw_host_slab *each = pw_slabs.slabs; each; each = each->next) {
        size_t before = taken;
        PW_TRY(pw_span_validate(each->first, each->size, &taken));
        PW_VERIFY(taken - before == each->stored);
        total += each->size;
    }
    PW_VERIFY(taken == (size_t)stats->stored_bytes.current);
    PW_VERIFY(total <= (size_t)(stats->pinned_bytes.current + stats->pageable_bytes.current));
    PW_VERIFY(pw_slabs.committed <= (size_t)stats->host_limit);
    return pw_holes_validate(&pw_slabs.pageable);
}
