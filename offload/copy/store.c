#include "offload/copy/store.h"

#include "offload/copy/staging.h"
#include "offload/host/machine.h"
#include "offload/host/pool.h"

#define SMALLEST_SLAB PW_MIB
#define LARGEST_SLAB (256 * PW_MIB)

typedef struct slab {
    pw_range *first;
    size_t size;
    pw_route *route; /* NULL if pageable */
    struct slab *next;
} slab;

static pw_mutex lock = PW_MUTEX(PW_RANK_STORE);
static pw_free_list records;
static slab *slabs;
static pw_holes pageable;
static size_t committed;      /* the ring, the slabs, and those being leased */
static size_t left_to_others; /* of the pinned budget: for data loaders, and for overflow */
static pageweave_offload_stats stats;

void pw_store_open(const pw_options *options, size_t ring_bytes) {
    size_t host_limit = pw_min(pw_host_limit(options), PW_LARGEST_REQUEST);
    size_t for_loaders = pw_min(pw_pinned_limit(options) / 8, 64 * PW_MIB);
    pw_lock(&lock);
    committed = ring_bytes;
    left_to_others = for_loaders + pw_min(options->overflow, PW_LARGEST_REQUEST);
    stats.ring_bytes = (int64_t)ring_bytes;
    stats.host_limit = (int64_t)host_limit;
    pw_unlock(&lock);
}

static pw_holes *holes_of(pw_route *route) { return route ? &route->pinned : &pageable; }

static pageweave_counter *held(const pw_route *route) {
    return route ? &stats.pinned_bytes : &stats.pageable_bytes;
}

static size_t room(void) { return pw_excess((size_t)stats.host_limit, committed); }

/* A power of two, which neither pool rounds. It exceeds the shortfall by little of the whole. */
static size_t slab_size(size_t shortfall, size_t most) {
    size_t size = LARGEST_SLAB;
    while (size > most || (size > SMALLEST_SLAB && size > pw_max(shortfall, committed / 64)))
        size /= 2;
    return size;
}

static void enlist(slab *added) {
    pw_holes_give(&records, holes_of(added->route), added->first, 0);
    added->next = slabs;
    slabs = added;
}

/* Releases the lock meanwhile. */
static bool add_slab(pw_route *route, size_t size) {
    slab *added = malloc(sizeof *added);
    if (!added || !pw_ranges_reserve(&records, 1)) {
        free(added);
        return false;
    }
    *added = (slab){.first = pw_free_list_take(&records), .size = size, .route = route};
    void *memory = NULL;
    committed += size;
    pw_unlock(&lock);
    pw_host_allocate(route ? PW_PIN_IF_ROOM : PW_UNPINNED, size, &memory);
    pw_lock(&lock);
    if (!memory) {
        committed -= size;
        pw_free_list_put(&records, added->first);
        free(added);
        return false;
    }
    *added->first = (pw_range){.start = (uintptr_t)memory, .size = size, .span = added};
    enlist(added);
    pw_count_up(held(route), size);
    return true;
}

static pageweave_status make_room(pw_route *route, size_t size) {
    size_t largest_pin = SIZE_MAX, shortfall = 0;
    while ((shortfall = pw_excess(size, route->pinned.bytes + pageable.bytes))) {
        if (pw_round_up(shortfall, PW_ALIGNMENT) > room())
            return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "host_limit (%s) has been reached",
                           PW_SIZE(stats.host_limit));
        pw_unlock(&lock);
        size_t pinnable =
            pw_min(largest_pin,
                   pw_excess(pw_host_pinned_room(left_to_others + SMALLEST_SLAB), left_to_others));
        pw_lock(&lock);

        bool pinned = pinnable >= SMALLEST_SLAB;
        size_t wanted = slab_size(shortfall, pinned ? pw_min(room(), pinnable) : room());
        if (wanted < PW_ALIGNMENT || add_slab(pinned ? route : NULL, wanted))
            continue;
        if (!pinned)
            return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "the host has no more memory");
        largest_pin = wanted / 2;
    }
    /* Only the last piece of each tier splits a hole. */
    return pw_ranges_reserve(&records, PW_TIERS) ? PAGEWEAVE_OK : PW_NO_METADATA();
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

pageweave_status pw_store_take(pw_route *route, size_t size, pw_lodging *lodging) {
    size_t rounded = pw_round_up(pw_min(size, PW_LARGEST_REQUEST), PW_ALIGNMENT);
    pw_lock(&lock);
    pageweave_status status = make_room(route, rounded);
    if (status == PAGEWEAVE_OK) {
        size_t pinned = pw_min(rounded, route->pinned.bytes);
        lodging->pieces[PW_PINNED] = take_pieces(&route->pinned, pinned);
        lodging->pieces[PW_PAGEABLE] = take_pieces(&pageable, rounded - pinned);
        lodging->bytes[PW_PINNED] = pw_min(pinned, size);
        lodging->bytes[PW_PAGEABLE] = pw_excess(size, pinned);
        pw_count_up(&stats.stored_bytes, rounded);
    }
    pw_unlock(&lock);
    return status;
}

void pw_store_give(pw_lodging *lodging) {
    pw_lock(&lock);
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS; tier++) {
        for (pw_range *piece = lodging->pieces[tier], *next = NULL; piece; piece = next) {
            next = piece->next_piece;
            pw_count_down(&stats.stored_bytes, piece->size);
            pw_holes_give(&records, holes_of(((slab *)piece->span)->route), piece, 0);
        }
    }
    pw_unlock(&lock);
    *lodging = (pw_lodging){0};
}

static slab *delist_empty(void) {
    slab *empty = NULL;
    for (slab **link = &slabs; *link;) {
        slab *each = *link;
        if (!each->first->holes || !pw_range_fills_span(each->first)) {
            link = &each->next;
            continue;
        }
        *link = each->next;
        pw_holes_carve(&records, each->first, each->first->start, each->size);
        each->next = empty;
        empty = each;
    }
    return empty;
}

static pageweave_status give_back(const slab *empty) {
    if (empty->route) {
        PW_TRY(pw_context_enter(empty->route->context));
        pageweave_status status = PW_WAIT(stream_synchronize, empty->route->direct);
        pw_context_leave();
        PW_TRY(status);
    } else {
        pw_worker_catch_up();
    }
    return pw_host_release((void *)empty->first->start);
}

pageweave_status pw_store_trim(void) {
    pageweave_status status = PAGEWEAVE_OK;
    pw_lock(&lock);
    for (slab *empty = delist_empty(), *next = NULL; empty; empty = next) {
        next = empty->next;
        pw_unlock(&lock);
        if (status == PAGEWEAVE_OK)
            status = give_back(empty);
        pw_lock(&lock);
        if (status != PAGEWEAVE_OK) {
            enlist(empty);
            continue;
        }
        committed -= empty->size;
        pw_count_down(held(empty->route), empty->size);
        pw_free_list_put(&records, empty->first);
        free(empty);
    }
    pw_unlock(&lock);
    return status;
}

void pw_store_stats(pageweave_offload_stats *copy) {
    pw_lock(&lock);
    *copy = stats;
    pw_unlock(&lock);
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
