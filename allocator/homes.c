#include "allocator/homes.h"

#include <time.h>

#include "allocator/backing.h"
#include "allocator/live.h"
#include "allocator/pages.h"
#include "allocator/vacancy.h"

/* One part in so many. */
enum { TOLERATED_WASTE = 8 };

/* Address space is reserved in large pieces, and never given back. */
static pageweave_status find_addresses(pw_device *device, pw_holes *pool, size_t size,
                                       pw_range **range) {
    if (!pw_ranges_reserve(&device->ranges, 3))
        return PW_NO_METADATA();
    pw_range *hole = pw_holes_fit(pool, size);
    if (!hole) {
        size_t reserved = pw_round_up(pw_max(size, device->limit), device->granularity);
        CUdeviceptr start = 0;
        PW_TRY(PW_CALL(reserve, &start, reserved, device->granularity, 0, 0));
        hole = pw_span_open(&device->ranges, pool, start, reserved, NULL);
    }
    *range = pw_holes_carve(&device->ranges, hole, hole->start, size);
    return PAGEWEAVE_OK;
}

static void enrol(pw_device *device, pw_home *home, pw_stretch addresses, pw_range *range) {
    *home = (pw_home){.by_address = {.key = addresses.start, .tie = addresses.start},
                      .by_use = {.key = ++device->homes.clock, .tie = addresses.start},
                      .start = addresses.start,
                      .size = addresses.size,
                      .range = range,
                      .references = 1};
    pw_tree_insert(&device->homes.by_address, &home->by_address);
}

static pageweave_status open_home(pw_device *device, size_t size, bool fresh, pw_home **opened) {
    if (device->ability == PW_SEGMENTS)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "this GPU cannot map pages");
    pw_home *home = malloc(sizeof *home);
    pw_range *range = NULL;
    pageweave_status status =
        home ? find_addresses(device, fresh ? &device->homes.fresh : &device->homes.spare,
                              pw_round_up(size, device->granularity), &range)
             : PW_NO_METADATA();
    if (status != PAGEWEAVE_OK) {
        free(home);
        return status;
    }
    enrol(device, home, (pw_stretch){range->start, range->size}, range);
    home->was_fresh = fresh;
    *opened = home;
    return PAGEWEAVE_OK;
}

pageweave_status pw_home_open(pw_device *device, size_t size, pw_home **opened) {
    return open_home(device, size, false, opened);
}

static void give_addresses_back(pw_device *device, const pw_home *home) {
    bool is_fresh = home->was_fresh && !home->has_had_memory;
    device->homes.spoiled_bytes += home->was_fresh && !is_fresh ? home->size : 0;
    pw_holes_give(&device->ranges, is_fresh ? &device->homes.fresh : &device->homes.spare,
                  home->range, 0);
}

void pw_home_unref(pw_device *device, pw_home *home) {
    home->references--;
    if (!home->blocks && pw_backing_drop(device, home) != PAGEWEAVE_OK)
        device->homes.has_leftovers = true;
    if (home->references || home->backing.page.created)
        return;
    for (pw_home_use use = 0; use < PW_HOME_USES; use++)
        for (size_t i = 0; i < PW_SHARED_HOMES; i++)
            if (device->homes.shared[use][i].home == home)
                device->homes.shared[use][i].home = NULL;
    pw_tree_remove(&device->homes.by_address, &home->by_address);
    if (home->range)
        give_addresses_back(device, home);
    free(home);
}

pw_home *pw_home_at(const pw_device *device, uintptr_t address) {
    pw_home *home = (pw_home *)pw_tree_up_to(device->homes.by_address, address, UINT64_MAX);
    return home && address - home->start < home->size ? home : NULL;
}

static bool can_share(const pw_home *home, size_t size, pw_home_use use) {
    bool has_moved = home && home->backing.page.created && use != PW_FOR_LATER &&
                     home->backing.on_host != (use == PW_FOR_HOST);
    return home && !has_moved && size <= home->size - home->filled;
}

/* Finds the entry for a size, and puts it first. A new one displaces that used longest ago. */
static pw_shared_home *recall(pw_shared_home *entries, size_t size, bool *is_known) {
    size_t at = 0;
    while (at + 1 < PW_SHARED_HOMES && entries[at].size != size)
        at++;
    *is_known = entries[at].size == size;
    pw_shared_home found = *is_known ? entries[at] : (pw_shared_home){size, NULL};
    memmove(entries + 1, entries, at * sizeof *entries);
    *entries = found;
    return entries;
}

/* Room for as few blocks of this size as waste little when it is rounded up to the driver's unit.
 */
static size_t thrifty_size(const pw_device *device, size_t size) {
    size_t total = size;
    while (pw_round_up(total, device->granularity) - total > total / TOLERATED_WASTE &&
           total + size <= device->limit / 32)
        total += size;
    return total;
}

pageweave_status pw_homes_reserve(pw_device *device, size_t size, pw_home_use use,
                                  uintptr_t *address) {
    if (device->ability == PW_SEGMENTS)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "this GPU cannot map pages");
    size = pw_round_up(pw_min(size, PW_LARGEST_REQUEST), PW_ALIGNMENT);
    bool is_small = size <= device->granularity / TOLERATED_WASTE, is_known = false;
    pw_shared_home *shared = recall(device->homes.shared[use], is_small ? 0 : size, &is_known);
    pw_home *home = shared->home;
    if (can_share(home, size, use)) {
        home->references++;
    } else {
        /* A program that keeps spoiling fresh addresses must not use up the address space. */
        bool fresh = use == PW_FOR_LATER && device->homes.spoiled_bytes < device->limit;
        PW_TRY(open_home(device, is_known && !is_small ? thrifty_size(device, size) : size, fresh,
                         &home));
        shared->home = home;
    }
    *address = home->start + home->filled;
    home->filled += size;
    return PAGEWEAVE_OK;
}

static bool is_listed(const pw_home *home) {
    return home->blocks && !home->is_migrating && (home->backing.on_host || !home->wired);
}

static pw_node **list_for(pw_homes *homes, const pw_home *home) {
    return home->backing.on_host ? &homes->on_host : &homes->on_gpu;
}

void pw_home_unlist(pw_device *device, pw_home *home) {
    if (!is_listed(home))
        return;
    pw_tree_remove(list_for(&device->homes, home), &home->by_use);
    device->homes.movable_bytes -= home->backing.on_host ? 0 : home->size;
}

void pw_home_list(pw_device *device, pw_home *home) {
    if (!is_listed(home))
        return;
    pw_tree_insert(list_for(&device->homes, home), &home->by_use);
    device->homes.movable_bytes += home->backing.on_host ? 0 : home->size;
}

static size_t bytes_on_host(const pw_home *home, const pw_block *block) {
    return home->backing.on_host ? pw_min(home->size, block->size) : 0;
}

void pw_home_recount(pw_device *device, const pw_home *home) {
    for (pw_block *block = home->blocks; block; block = block->next_in_home) {
        size_t now = bytes_on_host(home, block), change = now ? now : block->on_host;
        if (now == block->on_host)
            continue;
        (now ? pw_class_down : pw_class_up)(device->stats.active_bytes, pw_size_class(block),
                                            change);
        if (pw_live_find(&device->live, block->address) == block)
            (now ? pw_class_down : pw_class_up)(device->stats.allocated_bytes, pw_size_class(block),
                                                change);
        block->on_host = now;
    }
}

void pw_home_await(pw_device *device, const pw_home *home) {
    while (home->is_migrating) {
        pw_unlock(&device->lock);
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
        pw_lock(&device->lock);
    }
}

void pw_home_admit(pw_device *device, pw_home *home, pw_block *block) {
    pw_home_unlist(device, home);
    home->has_had_memory = true;
    block->home = home;
    block->on_host = bytes_on_host(home, block);
    block->next_in_home = home->blocks;
    home->blocks = block;
    home->references++;
    home->by_use.key = ++device->homes.clock;
    pw_home_list(device, home);
}

void pw_home_dismiss(pw_device *device, pw_block *block) {
    pw_home *home = block->home;
    pw_home_unlist(device, home);
    pw_block **link = &home->blocks;
    while (*link && *link != block)
        link = &(*link)->next_in_home;
    *link = block->next_in_home;
    home->wired -= block->wired;
    block->home = NULL;
    pw_home_list(device, home);
    pw_home_unref(device, home);
}

void pw_home_wire(pw_device *device, pw_block *block) {
    if (!block->home || block->wired)
        return;
    pw_home_unlist(device, block->home);
    block->wired = true;
    block->home->wired++;
    pw_home_list(device, block->home);
}

void pw_home_in_heap(pw_device *device, pw_block *block, pw_stretch pages) {
    pw_home *home = malloc(sizeof *home);
    if (!home)
        return;
    enrol(device, home, pages, NULL);
    pw_home_admit(device, home, block);
    home->references--;
}

bool pw_home_forget(pw_device *device, pw_block *block) {
    const pw_home *home = block->home;
    if (home && !home->range && !home->backing.page.created && !home->is_migrating &&
        !home->needs_repair)
        pw_home_dismiss(device, block);
    return !block->home;
}

pageweave_status pw_home_repair(pw_device *device, pw_home *home) {
    if (!home->needs_repair)
        return PAGEWEAVE_OK;
    const pw_page *page = &home->backing.page;
    if (page->created && !page->mapped && !home->range)
        PW_TRY(pw_vacate(device, home->blocks));
    PW_TRY(page->created ? pw_backing_map(device, home)
                         : pw_grant_access(device, home->start, home->size));
    home->needs_repair = false;
    return PAGEWEAVE_OK;
}

void pw_homes_drop_leftovers(pw_device *device) {
    pw_node **all = &device->homes.by_address;
    device->homes.has_leftovers = false;
    for (pw_node *node = pw_tree_first(*all), *next = NULL; node; node = next) {
        next = pw_tree_next(*all, node);
        pw_home *home = (pw_home *)node;
        if (!home->blocks && !home->is_migrating) {
            home->references++;
            pw_home_unref(device, home);
        }
    }
}
