/* Host blocks: pinned while the budget lasts, pageable beyond it, and never reused while a
 * copy may still touch them. */
#include "offload/host_pool.h"

#include "allocator/base/options.h"
#include "allocator/base/pending.h"
#include "allocator/base/table.h"
#include "offload/chunks.h"
#include "offload/machine.h"
#include "offload/summary.h"

/* Below this, growing is always better than making the host wait for the card. */
#define GROWTH_WITHOUT_WAITING (16 * PW_MIB)

typedef struct host_block {
    pw_uses uses; /* first, so that a queued pw_uses leads back to its block */
    pw_range *range;
    struct host_block *next_unwatched;
} host_block;

static pw_chunks chunks = {.lock = PTHREAD_MUTEX_INITIALIZER};
static const pw_options *options;
static pw_table live;
static pw_pending pending;
static host_block *unwatched; /* freed under pinned_reuse:sync, their copies unknown */
static size_t peak_demand;    /* unlike the statistics' peak, never reset */

static pw_tier tier_of(const host_block *block) {
    return ((const pw_chunk *)block->range->span)->tier;
}

static void retire(void *unused, pw_uses *uses) {
    (void)unused;
    host_block *block = (host_block *)uses;
    pw_holes_give(&chunks.ranges, ((pw_chunk *)block->range->span)->holes, block->range, 0);
    free(block);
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

static pw_range *take(pw_tier tier, size_t size) {
    pw_range *hole = pw_holes_fit(pw_chunks_holes(&chunks, tier, size), size);
    return hole && pw_ranges_reserve(&chunks.ranges, 1)
               ? pw_holes_carve(&chunks.ranges, hole, hole->start, size)
               : NULL;
}

/* What the pool aims to stay under: a fifth more than the most that was ever live. */
static size_t fair_size(void) { return peak_demand + peak_demand / 5; }

static pw_uses *oldest_pending(pw_tier tier, size_t size) {
    for (pw_uses *uses = pending.first; uses; uses = uses->next_pending)
        if (((pw_chunk *)((host_block *)uses)->range->span)->holes ==
            pw_chunks_holes(&chunks, tier, size))
            return uses;
    return NULL;
}

/* The host runs ahead of the card, so last step's blocks are often still being read. Waiting
 * for the oldest keeps the pool from holding two steps' worth, and leaves the card busy. */
static pageweave_status wait_for_room(pw_tier tier, size_t size, size_t ceiling, pw_range **range) {
    pw_uses *oldest = NULL;
    while (!*range && chunks.committed[tier] + pw_chunk_preferred(size) > ceiling) {
        if (unwatched) {
            PW_TRY(synchronize_unwatched());
        } else if ((oldest = oldest_pending(tier, size))) {
            chunks.stats.waits++;
            PW_TRY(pw_uses_wait(oldest, &chunks.lock));
        } else {
            break;
        }
        pw_pending_reap(&pending, true, retire, NULL);
        *range = take(tier, size);
    }
    return PAGEWEAVE_OK;
}

/* Leaves `range` NULL if the tier has no room. */
static pageweave_status place_in_tier(pw_tier tier, size_t size, pw_range **range) {
    size_t limit = tier == PW_PINNED ? chunks.pinned_limit : SIZE_MAX;
    *range = take(tier, size);
    if (*range || size > limit)
        return PAGEWEAVE_OK;

    size_t ceiling = pw_min(limit, pw_max(fair_size(), GROWTH_WITHOUT_WAITING));
    PW_TRY(wait_for_room(tier, size, ceiling, range));
    size_t room = pw_excess(limit, chunks.committed[tier] - pw_chunks_idle_bytes(&chunks, tier));
    if (*range || room < pw_chunk_least(size))
        return PAGEWEAVE_OK;

    size_t chunk_size =
        pw_chunk_preferred(size) <= room ? pw_chunk_preferred(size) : pw_chunk_least(size);
    pw_chunks_shed(&chunks, tier, pw_excess(ceiling, chunk_size));
    if (chunks.committed[tier] + chunk_size <= limit &&
        pw_chunks_add(&chunks, tier, chunk_size, size) == PAGEWEAVE_OK)
        *range = take(tier, size);
    return PAGEWEAVE_OK;
}

static pageweave_status place(size_t size, pw_range **range) {
    pw_pending_reap(&pending, false, retire, NULL);
    *range = take(PW_PINNED, size);
    if (*range)
        return PAGEWEAVE_OK;
    pw_pending_reap(&pending, true, retire, NULL);

    size_t limit = chunks.pinned_limit;
    PW_TRY(place_in_tier(PW_PINNED, size, range));
    /* A refusal has lowered the limit: idle chunks or unfinished copies may now make room. */
    if (!*range && chunks.pinned_limit < limit)
        PW_TRY(place_in_tier(PW_PINNED, size, range));
    if (*range)
        return PAGEWEAVE_OK;

    PW_TRY(place_in_tier(PW_PAGEABLE, size, range));
    if (!*range)
        return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY,
                       "out of host memory: %s could be neither pinned nor mapped, with %s pinned "
                       "and %s pageable already held",
                       PW_SIZE(size), PW_SIZE(chunks.committed[PW_PINNED]),
                       PW_SIZE(chunks.committed[PW_PAGEABLE]));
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
    /* Pinned pages cannot be swapped or reclaimed: leave the rest of the machine half. */
    chunks.pinned_limit =
        options->pinned_limit != PW_AUTO ? options->pinned_limit : pw_usable_ram() / 2;
    if (options->verbose) {
        pw_say("host pool: up to %s pinned", PW_SIZE(chunks.pinned_limit));
        pw_summarize_at_exit();
    }
    return PAGEWEAVE_OK;
}

static pageweave_status allocate(host_block *block, size_t size) {
    if (!options)
        PW_TRY(start_pool());
    size_t earlier_peak = peak_demand;
    peak_demand = pw_max(peak_demand, (size_t)chunks.stats.live_bytes.current + size);
    pageweave_status status = place(size, &block->range);
    if (status != PAGEWEAVE_OK) {
        peak_demand = earlier_peak;
        return status;
    }
    if (!pw_table_reserve(&live)) {
        pw_holes_give(&chunks.ranges, ((pw_chunk *)block->range->span)->holes, block->range, 0);
        return PW_NO_METADATA();
    }
    pw_table_add(&live, block->range->start, block);
    pw_count_up(&chunks.stats.blocks, 1);
    pw_count_up(&chunks.stats.live_bytes, size);
    chunks.stats.pageable_blocks += tier_of(block) == PW_PAGEABLE;
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_host_allocate(void **pointer, size_t size) {
    *pointer = NULL;
    if (!size)
        return PAGEWEAVE_OK;
    PW_REFUSE_IN_CHILD();
    host_block *block = calloc(1, sizeof *block);
    if (!block)
        return PW_NO_METADATA();

    pthread_mutex_lock(&chunks.lock);
    pageweave_status status =
        allocate(block, pw_round_up(pw_min(size, PW_LARGEST_REQUEST), PW_ALIGNMENT));
    if (status == PAGEWEAVE_OK)
        *pointer = (void *)block->range->start;
    else
        free(block);
    pthread_mutex_unlock(&chunks.lock);
    return status;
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
        pw_count_down(&chunks.stats.live_bytes, block->range->size);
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
    for (const pw_chunk *chunk = chunks.list; chunk && !block; chunk = chunk->next) {
        if (address - chunk->first->start >= chunk->size)
            continue;
        const pw_range *range = chunk->first;
        while (pw_range_end(range) <= address)
            range = range->after;
        return pw_table_find(&live, range->start);
    }
    return block;
}

pageweave_status pageweave_host_record_stream(void *pointer, int device, pageweave_stream stream) {
    PW_REFUSE_IN_CHILD();
    pw_context *context = NULL;
    PW_TRY(pw_context_get(device, &context));
    pthread_mutex_lock(&chunks.lock);
    host_block *block = block_holding((uintptr_t)pointer);
    pageweave_status status = block
                                  ? pw_uses_add(&block->uses, context, pw_stream_canonical(stream))
                                  : refuse_pointer(pointer);
    pthread_mutex_unlock(&chunks.lock);
    return status;
}

pageweave_status pageweave_host_empty_cache(void) {
    if (pw_forked)
        return PAGEWEAVE_OK;
    pthread_mutex_lock(&chunks.lock);
    pageweave_status status = unwatched ? synchronize_unwatched() : PAGEWEAVE_OK;
    pw_pending_reap(&pending, true, retire, NULL);
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS && status == PAGEWEAVE_OK; tier++)
        status = pw_chunks_shed(&chunks, tier, 0);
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
            claimed += ((const host_block *)live.slots[at].record)->range->size;
    PW_VERIFY(claimed == (size_t)chunks.stats.live_bytes.current);
    for (const pw_uses *uses = pending.first; uses; uses = uses->next_pending)
        claimed += ((const host_block *)uses)->range->size;
    for (const host_block *block = unwatched; block; block = block->next_unwatched)
        claimed += block->range->size;
    PW_VERIFY(claimed == taken);
    return PAGEWEAVE_OK;
}

pageweave_status pw_host_pool_validate(void) {
    pthread_mutex_lock(&chunks.lock);
    pageweave_status status = validate();
    pthread_mutex_unlock(&chunks.lock);
    return status;
}
