#include "offload/copy/store.h"

#include "allocator/backing.h"
#include "offload/host/machine.h"
#include "offload/host/overflow.h"

#define SMALLEST_SLAB PW_MIB
#define LARGEST_SLAB (256 * PW_MIB)

typedef struct slab {
    pw_range *first;
    size_t size;
    const pw_channel *channels; /* NULL if pageable */
    struct slab *next;
} slab;

static pw_mutex lock = PW_POLLED_MUTEX(PW_RANK_STORE);
static const pw_options *options;
static pw_free_list records;
static slab *slabs;
static pw_holes pinned[PW_MAX_DEVICES], pageable;
static pw_ring ring;
static size_t committed;      /* the ring, the slabs, and those being leased */
static size_t left_to_others; /* of the pinned budget: for data loaders, and for overflow */
static pageweave_offload_stats stats;

static void lock_store(const pw_options *fixed) {
    pw_lock(&lock);
    if (options || !fixed)
        return;
    options = fixed;
    size_t limit = pw_pinned_limit(options), for_loaders = pw_min(limit / 8, 64 * PW_MIB);
    /* Where the driver sets a low cap, all of that goes to overflow, which has no other way. */
    size_t for_overflow = options->overflow == PW_AUTO
                              ? pw_max(limit / 4, pw_min(limit, PW_HIGHEST_KNOWN_CAP))
                              : options->overflow;
    left_to_others = for_loaders + pw_min(for_overflow, PW_LARGEST_REQUEST);
    stats.host_limit = (int64_t)pw_min(pw_host_limit(options), PW_LARGEST_REQUEST);
}

/* Overflow's peak comes again at each step, and the pool keeps its chunks meanwhile. */
static size_t room(void) {
    size_t shared = options->overflow == PW_AUTO ? pw_overflow_peak() : 0;
    return pw_saturating_sub((size_t)stats.host_limit, committed + shared + pw_host_page_bytes());
}

/* Releases the lock meanwhile. */
static pageweave_status pin_ring(void) {
    size_t most = pw_min(room(), pw_ring_limit((size_t)stats.host_limit));
    pw_ring found = {0};
    pw_unlock(&lock);
    pageweave_status status = pw_host_ring(most, &found);
    pw_lock(&lock);
    if (ring.size || !found.size || found.size > room())
        return status;
    ring = found;
    committed += ring.size;
    stats.ring_bytes = (int64_t)ring.size;
    if (options->verbose.on)
        pw_say("offload: a ring of %s", PW_SIZE(ring.size));
    return PAGEWEAVE_OK;
}

pageweave_status pw_store_ring(pw_ring *current) {
    const pw_options *fixed = NULL;
    PW_TRY(pw_options_fix(&fixed));
    lock_store(fixed);
    pageweave_status status = ring.size ? PAGEWEAVE_OK : pin_ring();
    *current = ring;
    pw_unlock(&lock);
    if (status == PAGEWEAVE_OK && !current->size && fixed->host_limit)
        PW_SAY_ONCE("no memory could be pinned for offload, so its copies are slower; they still "
                    "run beside the training thread");
    return status;
}

static pw_holes *holes_of(const pw_channel *channels) {
    return channels ? &pinned[channels->context->ordinal] : &pageable;
}

static pageweave_counter *reserved(const pw_channel *channels) {
    return channels ? &stats.pinned_bytes : &stats.pageable_bytes;
}

/* A power of two, which neither pool rounds. It exceeds the shortfall by little of the whole. */
static size_t slab_size(size_t shortfall, size_t most) {
    size_t size = LARGEST_SLAB;
    while (size > most || (size > SMALLEST_SLAB && size > pw_max(shortfall, committed / 64)))
        size /= 2;
    return size;
}

static void enlist(slab *added) {
    pw_holes_give(&records, holes_of(added->channels), added->first, 0);
    added->next = slabs;
    slabs = added;
}

static void forget(slab *gone) {
    committed -= gone->size;
    pw_free_list_put(&records, gone->first);
    free(gone);
}

/* This and those that follow release the lock meanwhile. */
static bool add_slab(const pw_channel *channels, size_t size) {
    slab *added = malloc(sizeof *added);
    if (!added || !pw_ranges_reserve(&records, 1)) {
        free(added);
        return false;
    }
    *added = (slab){.first = pw_free_list_take(&records), .size = size, .channels = channels};
    void *memory = NULL;
    committed += size;
    pw_unlock(&lock);
    pw_host_allocate(channels ? PW_PIN_IF_ROOM : PW_UNPINNED, size, &memory);
    pw_lock(&lock);
    *added->first = (pw_range){.start = (uintptr_t)memory, .size = size, .span = added};
    pw_count_up(reserved(channels), memory ? size : 0);
    (memory ? enlist : forget)(added);
    return memory;
}

/* Takes empty slabs out of use, until they hold `bytes`. */
static slab *delist_empty(bool only_pageable, size_t bytes) {
    slab *empty = NULL;
    for (slab **link = &slabs; *link && bytes;) {
        slab *each = *link;
        if (!each->first->holes || !pw_range_fills_span(each->first) ||
            (only_pageable && each->channels)) {
            link = &each->next;
            continue;
        }
        *link = each->next;
        pw_holes_carve(&records, each->first, each->first->start, each->size);
        bytes = pw_saturating_sub(bytes, each->size);
        each->next = empty;
        empty = each;
    }
    return empty;
}

static pageweave_status give_back(const slab *empty) {
    for (pw_direction each = 0; empty->channels && each < PW_DIRECTIONS; each++) {
        PW_TRY(pw_context_enter(empty->channels->context));
        pageweave_status status = PW_WAIT(stream_synchronize, empty->channels[each].direct);
        pw_context_leave();
        PW_TRY(status);
    }
    return pw_host_release((void *)empty->first->start);
}

static pageweave_status give_back_all(slab *empty) {
    pageweave_status status = PAGEWEAVE_OK;
    for (slab *next = NULL; empty; empty = next) {
        next = empty->next;
        pw_unlock(&lock);
        if (status == PAGEWEAVE_OK)
            status = give_back(empty);
        pw_lock(&lock);
        pw_count_down(reserved(empty->channels), status == PAGEWEAVE_OK ? empty->size : 0);
        (status == PAGEWEAVE_OK ? forget : enlist)(empty);
    }
    return status;
}

/* Pins as much of the shortfall as the budget allows. Pageable slabs date from a time when it
 * allowed less, so each new slab replaces as much of those as is empty. */
static void grow_pinned(const pw_channel *channels, size_t size) {
    size_t largest = LARGEST_SLAB, shortfall = 0;
    while ((shortfall = pw_saturating_sub(pageable.bytes >= size ? 2 * size : size,
                                          holes_of(channels)->bytes))) {
        size_t allowed = pw_host_pinned_room(left_to_others + SMALLEST_SLAB);
        size_t most = pw_min(largest, pw_saturating_sub(allowed, left_to_others));
        if (most < SMALLEST_SLAB)
            return;
        size_t wanted = slab_size(shortfall, most);
        slab *replaced = delist_empty(true, wanted);
        if (replaced) {
            give_back_all(replaced);
            pw_unlock(&lock);
            pw_host_shed_pageable();
            pw_lock(&lock);
        }
        wanted = slab_size(shortfall, pw_min(most, room()));
        if (wanted < PW_ALIGNMENT)
            return;
        if (!add_slab(channels, wanted))
            largest = wanted / 2;
    }
}

static pageweave_status make_room(const pw_channel *channels, size_t size) {
    for (bool pinned_first = true;; pinned_first = false) {
        size_t shortfall = pw_saturating_sub(size, holes_of(channels)->bytes + pageable.bytes);
        if (pw_round_up(shortfall, PW_ALIGNMENT) > room())
            return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "host_limit (%s) has been reached",
                           PW_SIZE(stats.host_limit));
        if (pinned_first)
            grow_pinned(channels, size);
        else if (!shortfall) /* Only the last piece of each tier splits a hole. */
            return pw_ranges_reserve(&records, PW_TIERS) ? PAGEWEAVE_OK : PW_NO_METADATA();
        else if (!add_slab(NULL, slab_size(shortfall, room())))
            return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "the host has no more memory");
    }
}

static pw_range *take_pieces(pw_holes *holes, size_t size) {
    pw_range *first = NULL;
    for (pw_range **link = &first; size; link = &(*link)->next_piece) {
        pw_range *hole = pw_holes_fit(holes, size);
        hole = hole ? hole : pw_holes_largest(holes);
        *link = pw_holes_carve(&records, hole, hole->start, pw_min(size, hole->size));
        size -= (*link)->size;
    }
    return first;
}

/* The last copy of a forward pass is the first wanted back, and no compute hides that. So the last
 * of the pinned memory is kept for as long as there is other room. */
static size_t pinned_share(size_t size, size_t pinned_room) {
    return pinned_room < 2 * size && pageable.bytes >= size ? 0 : pw_min(size, pinned_room);
}

pageweave_status pw_store_take(const pw_channel *channels, size_t size, pw_placement *placement) {
    size_t rounded = pw_round_up(pw_min(size, PW_LARGEST_REQUEST), PW_ALIGNMENT);
    pw_lock(&lock);
    PW_ASSERT(options);
    pageweave_status status = make_room(channels, rounded);
    if (status == PAGEWEAVE_OK) {
        size_t in_pinned = pinned_share(rounded, holes_of(channels)->bytes);
        placement->pieces[PW_PINNED] = take_pieces(holes_of(channels), in_pinned);
        placement->pieces[PW_PAGEABLE] = take_pieces(&pageable, rounded - in_pinned);
        placement->bytes[PW_PINNED] = pw_min(in_pinned, size);
        placement->bytes[PW_PAGEABLE] = pw_saturating_sub(size, in_pinned);
        pw_count_up(&stats.stored_bytes, rounded);
    }
    pw_unlock(&lock);
    return status;
}

void pw_store_give(const pw_placement *placement) {
    pw_lock(&lock);
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS; tier++) {
        for (pw_range *piece = placement->pieces[tier], *next = NULL; piece; piece = next) {
            next = piece->next_piece;
            pw_count_down(&stats.stored_bytes, piece->size);
            pw_holes_give(&records, holes_of(((slab *)piece->span)->channels), piece, 0);
        }
    }
    pw_unlock(&lock);
}

pageweave_status pw_store_trim(void) {
    pw_lock(&lock);
    pageweave_status status = give_back_all(delist_empty(false, SIZE_MAX));
    pw_unlock(&lock);
    return status;
}

size_t pw_store_room(void) {
    pw_lock(&lock);
    size_t left = room();
    pw_unlock(&lock);
    return left;
}

pageweave_offload_stats pw_store_stats(void) {
    lock_store(pw_options_if_fixed());
    pageweave_offload_stats copy = stats;
    pw_unlock(&lock);
    return copy;
}

static pageweave_status validate(void) {
    size_t taken = 0, total = 0;
    for (const slab *each = slabs; each; each = each->next) {
        PW_TRY(pw_span_validate(each->first, each->size, &taken));
        total += each->size;
    }
    PW_VERIFY(taken == (size_t)stats.stored_bytes.current);
    PW_VERIFY(total <= (size_t)(stats.pinned_bytes.current + stats.pageable_bytes.current));
    PW_VERIFY(committed <= (size_t)stats.host_limit);
    return pw_holes_validate(&pageable);
}

pageweave_status pw_store_validate(void) {
    pw_lock(&lock);
    pageweave_status status = validate();
    pw_unlock(&lock);
    return status;
}
