/* Host blocks: pinned while the budget lasts, pageable beyond it, and never reused while a
 * copy may still touch them. */
#include "offload/host_pool.h"

#include "allocator/base/options.h"
#include "allocator/base/pending.h"
#include "allocator/base/table.h"
#include "offload/arena.h"
#include "offload/machine.h"
#include "offload/summary.h"

/* Below this, growing is always better than making the host wait for the card. */
#define GROWTH_WITHOUT_WAITING (16 * PW_MIB)

#define LARGEST_RING (8 * PW_MIB)
#define SMALLEST_RING (256 * PW_KIB)

typedef struct host_block {
    pw_uses uses; /* first, so that a queued pw_uses leads back to its block */
    uintptr_t address;
    size_t size;
    size_t footprint, chunk_size; /* the least and the preferred size of a chunk for it */
    pw_tier tier;
    pw_range *range; /* NULL in a jemalloc arena */
    struct host_block *next_unwatched;
} host_block;

static pw_chunks chunks = {.lock = PTHREAD_MUTEX_INITIALIZER};
static const pw_options *options;
static pw_table live;
static pw_pending pending;
static host_block *unwatched; /* freed under pinned_reuse:sync, their copies unknown */
static size_t peak_demand;    /* unlike the statistics' peak, never reset */

static struct {
    pthread_mutex_t lock; /* taken before the pool's, and held while pinning */
    host_block block;
    bool tried, in_use;
} ring = {.lock = PTHREAD_MUTEX_INITIALIZER};

static host_block describe(size_t size, bool may_grow) {
    size = pw_round_up(pw_min(size, PW_LARGEST_REQUEST), PW_ALIGNMENT);
    size_t footprint = chunks.stats.jemalloc ? pw_arena_footprint(size) : size;
    size_t least = pw_chunk_least(footprint);
    return (host_block){.size = size,
                        .footprint = footprint,
                        .chunk_size = may_grow ? pw_max(least, pw_chunk_preferred(size)) : least};
}

static pw_holes *holes_for(const host_block *block) {
    return pw_chunks_holes(&chunks, block->tier, block->footprint);
}

/* Places the block in its tier's present chunks. */
static bool take(host_block *block) {
    if (chunks.stats.jemalloc) {
        block->address = pw_arena_take(block->tier, block->size);
        return block->address;
    }
    pw_range *hole = pw_holes_fit(holes_for(block), block->size);
    if (!hole || !pw_ranges_reserve(&chunks.ranges, 1))
        return false;
    block->address = hole->start;
    block->range = pw_holes_carve(&chunks.ranges, hole, hole->start, block->size);
    return true;
}

static void give(const host_block *block) {
    if (block->range)
        pw_holes_give(&chunks.ranges, holes_for(block), block->range, 0);
    else
        pw_arena_give(block->address);
}

static void retire(void *unused, pw_uses *uses) {
    (void)unused;
    give((host_block *)uses);
    free(uses);
}

static void put_aside(host_block *block) {
    if (block->uses.first)
        pw_pending_add(&pending, &block->uses);
    else
        retire(NULL, &block->uses);
}

static pageweave_status synchronize_unwatched(void) {
    host_block *batch = unwatched;
    unwatched = NULL;
    chunks.stats.waits++;
    pthread_mutex_unlock(&chunks.lock);
    pageweave_status status = pw_contexts_synchronize_active();
    pthread_mutex_lock(&chunks.lock);
    for (host_block *block = batch, *next = NULL; block; block = next) {
        next = block->next_unwatched;
        if (status == PAGEWEAVE_OK) {
            put_aside(block);
        } else {
            block->next_unwatched = unwatched;
            unwatched = block;
        }
    }
    return status;
}

/* What the pool aims to stay under: a fifth more than the most that was ever live. */
static size_t fair_size(void) { return peak_demand + peak_demand / 5; }

static pw_uses *oldest_pending(const pw_holes *holes) {
    pw_uses *uses = pending.first;
    while (uses && holes_for((host_block *)uses) != holes)
        uses = uses->next_pending;
    return uses;
}

/* The host runs ahead of the card, so last step's blocks are often still being read. Waiting
 * for the oldest keeps the pool from holding two steps' worth, and leaves the card busy. */
static pageweave_status wait_for_room(host_block *block, size_t ceiling) {
    pw_uses *oldest = NULL;
    while (!block->address && chunks.committed[block->tier] + block->chunk_size > ceiling) {
        if (unwatched) {
            PW_TRY(synchronize_unwatched());
        } else if ((oldest = oldest_pending(holes_for(block)))) {
            chunks.stats.waits++;
            PW_TRY(pw_uses_wait(oldest, &chunks.lock));
        } else {
            break;
        }
        pw_pending_reap(&pending, true, retire, NULL);
        take(block);
    }
    return PAGEWEAVE_OK;
}

static size_t room_in(pw_tier tier, size_t limit) {
    return pw_excess(limit, chunks.committed[tier] - pw_chunks_idle_bytes(&chunks, tier));
}

static pageweave_status grow_and_take(host_block *block) {
    pw_tier tier = block->tier;
    size_t limit = tier == PW_PINNED ? chunks.pinned_limit : SIZE_MAX;
    if (take(block) || block->size > limit)
        return PAGEWEAVE_OK;

    size_t ceiling = pw_min(limit, pw_max(fair_size(), GROWTH_WITHOUT_WAITING));
    PW_TRY(wait_for_room(block, ceiling));
    size_t room = room_in(tier, limit), least = pw_chunk_least(block->footprint);
    if (block->address || room < least)
        return PAGEWEAVE_OK;

    size_t chunk_size = block->chunk_size <= room ? block->chunk_size : least;
    pw_chunks_shed(&chunks, tier, pw_excess(ceiling, chunk_size));
    if (chunks.committed[tier] + chunk_size <= limit &&
        pw_chunks_add(&chunks, tier, chunk_size, block->footprint) == PAGEWEAVE_OK)
        take(block);
    return PAGEWEAVE_OK;
}

/* Leaves the address 0 if the tier has no room. */
static pageweave_status place_in_tier(host_block *block, pw_tier tier) {
    block->tier = tier;
    pw_pending_reap(&pending, false, retire, NULL);
    if (take(block))
        return PAGEWEAVE_OK;
    pw_pending_reap(&pending, true, retire, NULL);

    size_t limit = chunks.pinned_limit;
    PW_TRY(grow_and_take(block));
    /* A refusal has lowered the limit: idle chunks or unfinished copies may now make room. */
    return !block->address && chunks.pinned_limit < limit ? grow_and_take(block) : PAGEWEAVE_OK;
}

static pageweave_status place_anywhere(host_block *block) {
    PW_TRY(place_in_tier(block, PW_PINNED));
    if (block->address)
        return PAGEWEAVE_OK;
    PW_TRY(place_in_tier(block, PW_PAGEABLE));
    if (!block->address)
        return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY,
                       "out of host memory: %s could be neither pinned nor mapped, with %s pinned "
                       "and %s pageable already held",
                       PW_SIZE(block->size), PW_SIZE(chunks.committed[PW_PINNED]),
                       PW_SIZE(chunks.committed[PW_PAGEABLE]));
    chunks.stats.pageable_blocks++;
    PW_SAY_ONCE("%s with %s pinned; host blocks that do not fit use pageable memory, so their "
                "copies block",
                chunks.stats.refused_pins ? "the driver refused to pin more"
                                          : "pinned_limit was reached",
                PW_SIZE(chunks.committed[PW_PINNED]));
    return PAGEWEAVE_OK;
}

static pageweave_status start_pool(void) {
    const pw_options *fixed = NULL;
    pw_context *context = NULL;
    PW_TRY(pw_options_fix(&fixed));
    PW_TRY(pw_context_any(&context));
    options = fixed;
    chunks.pinned_limit = pw_pinned_limit(options);
    if (options->host_pool == PW_JEMALLOC_POOL) {
        chunks.stats.jemalloc = pw_arena_open(&chunks) == PAGEWEAVE_OK;
        if (!chunks.stats.jemalloc)
            pw_say("using its own host pool, because %s", pageweave_last_error());
    }
    if (options->verbose) {
        pw_say("host pool: up to %s pinned%s", PW_SIZE(chunks.pinned_limit),
               chunks.stats.jemalloc ? ", placed by jemalloc" : "");
        pw_summarize_at_exit();
    }
    return PAGEWEAVE_OK;
}

/* Holds the lock only if it succeeds. */
static pageweave_status lock_pool(void) {
    PW_REFUSE_IN_CHILD();
    pthread_mutex_lock(&chunks.lock);
    pageweave_status status = options ? PAGEWEAVE_OK : start_pool();
    if (status != PAGEWEAVE_OK)
        pthread_mutex_unlock(&chunks.lock);
    return status;
}

/* These two expect the pool's lock held. */
static void lock_ring(void) {
    pthread_mutex_unlock(&chunks.lock);
    pthread_mutex_lock(&ring.lock);
    pthread_mutex_lock(&chunks.lock);
}

static void pin_ring(void) {
    lock_ring();
    size_t most = pw_min(chunks.pinned_limit / 4, pw_host_limit(options) / 8);
    for (size_t size = LARGEST_RING; !ring.tried && size >= SMALLEST_RING; size /= 2) {
        host_block block = describe(size, false);
        if (size <= most && place_in_tier(&block, PW_PINNED) == PAGEWEAVE_OK && block.address) {
            ring.block = block;
            break;
        }
    }
    ring.tried = true;
    pthread_mutex_unlock(&ring.lock);
}

pageweave_status pw_host_ring(char **memory, size_t *size) {
    PW_TRY(lock_pool());
    ring.in_use = true;
    pin_ring();
    *memory = (char *)ring.block.address;
    *size = ring.block.size;
    pthread_mutex_unlock(&chunks.lock);
    return PAGEWEAVE_OK;
}

/* A cap on pinning cannot be known until it is met, so the ring is pinned before the pool is
 * large enough to meet any. A job that pins next to nothing does not pay for one. */
static bool ring_is_due(const host_block *block) {
    return !ring.tried && options->offload != PAGEWEAVE_OFFLOAD_OFF &&
           chunks.committed[PW_PINNED] + block->chunk_size >
               pw_min(2 * LARGEST_RING, chunks.pinned_limit / 2);
}

/* A tier of PW_TIERS means any. */
static pageweave_status allocate(host_block *block, pw_tier tier) {
    if (ring_is_due(block))
        pin_ring();
    size_t earlier_peak = peak_demand;
    peak_demand = pw_max(peak_demand, (size_t)chunks.stats.live_bytes.current + block->size);
    pageweave_status status = tier == PW_TIERS ? place_anywhere(block) : place_in_tier(block, tier);
    if (!block->address) {
        peak_demand = earlier_peak;
        return status;
    }
    if (!pw_table_reserve(&live)) {
        give(block);
        block->address = 0;
        return PW_NO_METADATA();
    }
    pw_table_add(&live, block->address, block);
    pw_count_up(&chunks.stats.blocks, 1);
    pw_count_up(&chunks.stats.live_bytes, block->size);
    return PAGEWEAVE_OK;
}

pageweave_status pw_host_lease(pw_tier tier, size_t size, void **pointer) {
    *pointer = NULL;
    PW_TRY(lock_pool());
    host_block *block = malloc(sizeof *block);
    pageweave_status status = block ? PAGEWEAVE_OK : PW_NO_METADATA();
    if (block) {
        *block = describe(size, tier == PW_TIERS);
        status = allocate(block, tier);
        *pointer = (void *)block->address;
    }
    pthread_mutex_unlock(&chunks.lock);
    if (!*pointer)
        free(block);
    return status;
}

pageweave_status pageweave_host_allocate(void **pointer, size_t size) {
    *pointer = NULL;
    return size ? pw_host_lease(PW_TIERS, size, pointer) : PAGEWEAVE_OK;
}

size_t pw_host_pinned_room(void) {
    if (lock_pool() != PAGEWEAVE_OK)
        return 0;
    size_t room = room_in(PW_PINNED, chunks.pinned_limit);
    pthread_mutex_unlock(&chunks.lock);
    return room;
}

static pageweave_status refuse_pointer(const void *pointer) {
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                   "invalid host pointer %p: already freed, or not from pageweave", pointer);
}

pageweave_status pageweave_host_release(void *pointer) {
    if (!pointer || pw_forked)
        return PAGEWEAVE_OK;
    pthread_mutex_lock(&chunks.lock);
    host_block *block = pw_table_remove(&live, (uintptr_t)pointer);
    pageweave_status status = block ? PAGEWEAVE_OK : refuse_pointer(pointer);
    if (block) {
        pw_count_down(&chunks.stats.blocks, 1);
        pw_count_down(&chunks.stats.live_bytes, block->size);
        if (options->pinned_reuse == PW_REUSE_AFTER_SYNC) {
            block->next_unwatched = unwatched;
            unwatched = block;
        } else {
            put_aside(block);
        }
    }
    pthread_mutex_unlock(&chunks.lock);
    return status;
}

/* PyTorch names a block by its start where it can, but a tensor made from a bare pointer may
 * lie anywhere inside one. */
static host_block *block_holding(uintptr_t address) {
    host_block *block = pw_table_find(&live, address);
    if (block || !pw_chunks_find(&chunks, address))
        return block;
    for (size_t at = 0; at < live.capacity; at++) {
        block = live.slots[at].record;
        if (block && address - block->address < block->size)
            return block;
    }
    return NULL;
}

pageweave_status pw_host_record_stream(void *pointer, int device, CUstream stream, bool transient) {
    PW_REFUSE_IN_CHILD();
    pw_context *context = NULL;
    PW_TRY(pw_context_get(device, &context));
    stream = pw_stream_canonical(stream);
    pthread_mutex_lock(&chunks.lock);
    host_block *block = block_holding((uintptr_t)pointer);
    pageweave_status status = !block ? refuse_pointer(pointer)
                              : transient
                                  ? pw_uses_add_transient(&block->uses, &pending, context, stream)
                                  : pw_uses_add(&block->uses, context, stream);
    pthread_mutex_unlock(&chunks.lock);
    return status;
}

pageweave_status pageweave_host_record_stream(void *pointer, int device, pageweave_stream stream) {
    return pw_host_record_stream(pointer, device, stream, false);
}

pageweave_status pageweave_host_record_transient_stream(void *pointer, int device,
                                                        pageweave_stream stream) {
    return pw_host_record_stream(pointer, device, stream, true);
}

static bool awaits_a_synchronization(void) {
    const pw_uses *uses = pending.first;
    while (uses && !pw_uses_are_unwatched(uses))
        uses = uses->next_pending;
    return uses || unwatched;
}

pageweave_status pw_host_pool_empty(void) {
    pthread_mutex_lock(&chunks.lock);
    lock_ring();
    if (ring.block.address && !ring.in_use && !live.count) {
        give(&ring.block);
        ring.block = (host_block){0};
        ring.tried = false;
    }
    pthread_mutex_unlock(&ring.lock);

    pageweave_status status = awaits_a_synchronization() ? synchronize_unwatched() : PAGEWEAVE_OK;
    pw_pending_reap(&pending, true, retire, NULL);
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS && status == PAGEWEAVE_OK; tier++) {
        if (chunks.stats.jemalloc)
            pw_arena_purge(tier);
        status = pw_chunks_shed(&chunks, tier, 0);
    }
    peak_demand = (size_t)chunks.stats.live_bytes.current;
    pthread_mutex_unlock(&chunks.lock);
    return status;
}

void pageweave_get_host_stats(pageweave_host_stats *stats, size_t size) {
    pageweave_host_stats copy = {0};
    if (!pw_forked) {
        pthread_mutex_lock(&chunks.lock);
        copy = chunks.stats;
        copy.pinned_limit = (int64_t)chunks.pinned_limit;
        pthread_mutex_unlock(&chunks.lock);
    }
    pw_copy_stats(stats, size, &copy, sizeof copy);
}

void pageweave_reset_host_stats(unsigned what) {
    if (pw_forked)
        return;
    pthread_mutex_lock(&chunks.lock);
    pageweave_host_stats *stats = &chunks.stats;
    pageweave_counter *counters[] = {&stats->blocks,         &stats->live_bytes,
                                     &stats->pinned_chunks,  &stats->pinned_bytes,
                                     &stats->pageable_bytes, NULL};
    for (size_t i = 0; counters[i]; i++)
        pw_counters_reset(counters[i], 1, what);
    if (what & PAGEWEAVE_RESET_TOTALS)
        stats->pageable_blocks = stats->refused_pins = stats->waits = 0;
    pthread_mutex_unlock(&chunks.lock);
}

static pageweave_status validate(void) {
    size_t held[PW_TIERS] = {0}, taken = 0, in_holes = 0, claimed = 0;
    for (const pw_chunk *chunk = chunks.list; chunk; chunk = chunk->next) {
        PW_TRY(pw_span_validate(chunk->first, chunk->size, &taken));
        held[chunk->tier] += chunk->size;
    }
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS; tier++) {
        for (const pw_holes *holes = chunks.holes[tier]; holes < chunks.holes[tier] + 2; holes++) {
            PW_TRY(pw_holes_validate(holes));
            in_holes += holes->bytes;
        }
    }
    PW_VERIFY(taken + in_holes == held[PW_PINNED] + held[PW_PAGEABLE]);
    PW_VERIFY(held[PW_PINNED] == (size_t)chunks.stats.pinned_bytes.current);
    PW_VERIFY(held[PW_PAGEABLE] == (size_t)chunks.stats.pageable_bytes.current);

    for (size_t at = 0; at < live.capacity; at++)
        if (live.slots[at].record)
            claimed += ((const host_block *)live.slots[at].record)->size;
    PW_VERIFY(claimed == (size_t)chunks.stats.live_bytes.current);
    for (const pw_uses *uses = pending.first; uses; uses = uses->next_pending)
        claimed += ((const host_block *)uses)->size;
    for (const host_block *block = unwatched; block; block = block->next_unwatched)
        claimed += block->size;
    claimed += ring.block.size;
    PW_VERIFY(chunks.stats.jemalloc ? claimed <= taken : claimed == taken);
    return PAGEWEAVE_OK;
}

pageweave_status pw_host_pool_validate(void) {
    pthread_mutex_lock(&chunks.lock);
    pageweave_status status = validate();
    pthread_mutex_unlock(&chunks.lock);
    return status;
}
