#include "offload/host/chunks.h"

#include <sys/mman.h>
#include <unistd.h>

#define SHARED_CHUNK PW_MIB

/* A chunk suits any block of a third of its size. Where the pool has many such chunks, it also
 * suits far smaller ones, or a short batch after a long one would pin everything anew. */
enum { SNUG = 3, LOOSE = 16, MANY_CHUNKS = 8 };

pw_mutex pw_host_lock = PW_MUTEX(PW_RANK_HOST_POOL);
pw_host_chunks pw_chunks;

static size_t size_class(size_t chunk_size) { return 63 - (size_t)__builtin_clzll(chunk_size); }

size_t pw_chunk_least(size_t block_size) {
    return pw_round_up(block_size, (size_t)sysconf(_SC_PAGESIZE));
}

size_t pw_chunk_preferred(size_t block_size) {
    return pw_is_small_block(block_size) ? SHARED_CHUNK
                                         : pw_chunk_least(block_size + block_size / 8);
}

pw_chunk *pw_chunk_at(uintptr_t address) {
    pw_chunk *chunk = (pw_chunk *)pw_tree_up_to(pw_chunks.all, address, address);
    return chunk && address - chunk->first->start < chunk->size ? chunk : NULL;
}

static size_t largest_chunk_for(pw_tier tier, size_t block_size) {
    size_t share = pw_chunks.committed[tier] / MANY_CHUNKS;
    return pw_max(SNUG * block_size, share / LOOSE < block_size ? share : LOOSE * block_size);
}

bool pw_chunk_suits(const pw_chunk *chunk, size_t block_size) {
    return chunk->size <= pw_max(SHARED_CHUNK, largest_chunk_for(chunk->tier, block_size));
}

pw_range *pw_chunks_fit(pw_tier tier, size_t size, size_t block_size) {
    if (pw_is_small_block(block_size))
        return pw_holes_fit(&pw_chunks.holes[tier][0], size);
    pw_range *best = NULL;
    size_t last = size_class(largest_chunk_for(tier, block_size));
    for (size_t each = size_class(block_size); each <= last; each++) {
        pw_range *hole = pw_holes_fit(&pw_chunks.holes[tier][each], size);
        if (hole && (!best || hole->size < best->size) && pw_chunk_suits(hole->span, block_size))
            best = hole;
    }
    return best;
}

pw_range *pw_chunks_idle_of(pw_tier tier, size_t size) {
    pw_node *node = pw_tree_up_to(pw_chunks.idle[tier], size, UINTPTR_MAX);
    return node && node->key == size ? PW_RECORD_OF(node, pw_chunk, by_size)->first : NULL;
}

pw_range *pw_chunks_carve(pw_range *hole, uintptr_t start, size_t size) {
    PW_ASSERT_LOCKED(&pw_host_lock);
    pw_chunk *chunk = hole->span;
    if (pw_range_fills_span(hole)) {
        pw_tree_remove(&pw_chunks.idle[chunk->tier], &chunk->by_size);
        pw_chunks.idle_bytes[chunk->tier] -= chunk->size;
    }
    return pw_holes_carve(&pw_chunks.ranges, hole, start, size);
}

pw_range *pw_chunks_give(pw_range *range) {
    PW_ASSERT_LOCKED(&pw_host_lock);
    pw_chunk *chunk = range->span;
    pw_range *hole = pw_holes_give(&pw_chunks.ranges, chunk->holes, range, 0);
    if (pw_range_fills_span(hole)) {
        pw_tree_insert(&pw_chunks.idle[chunk->tier], &chunk->by_size);
        pw_chunks.idle_bytes[chunk->tier] += chunk->size;
    }
    return hole;
}

static pageweave_status obtain(pw_chunk *chunk, void **memory) {
    if (chunk->tier == PW_PAGEABLE) {
        *memory =
            mmap(NULL, chunk->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        return *memory != MAP_FAILED ? PAGEWEAVE_OK : PAGEWEAVE_OUT_OF_HOST_MEMORY;
    }
    PW_TRY(pw_context_any(&chunk->context));
    PW_TRY(pw_context_enter(chunk->context));
    CUstreamCaptureMode mode = pw_capture_relax();
    pageweave_status status = PW_WAIT(host_alloc, memory, chunk->size,
                                      CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    pw_capture_restore(mode);
    pw_context_leave();
    return status;
}

static pageweave_status give_back(const pw_chunk *chunk) {
    void *memory = (void *)chunk->first->start;
    if (chunk->tier == PW_PAGEABLE) {
        munmap(memory, chunk->size);
        return PAGEWEAVE_OK;
    }
    PW_TRY(pw_context_enter(chunk->context));
    CUstreamCaptureMode mode = pw_capture_relax();
    pageweave_status status = PW_WAIT(host_free, memory);
    pw_capture_restore(mode);
    pw_context_leave();
    return status;
}

pageweave_status pw_chunks_try_pinning(size_t size) {
    pw_range range = {0};
    pw_chunk trial = {.tier = PW_PINNED, .size = size, .first = &range};
    void *memory = NULL;
    PW_TRY(obtain(&trial, &memory));
    range.start = (uintptr_t)memory;
    return give_back(&trial);
}

static pageweave_counter *reserved_bytes(pw_tier tier) {
    return tier == PW_PINNED ? &pw_chunks.stats.pinned_bytes : &pw_chunks.stats.pageable_bytes;
}

/* The statistics follow the tree, so that they agree whenever the lock is released. */
static void enlist(pw_chunk *chunk) {
    uintptr_t start = chunk->first->start;
    chunk->by_address = (pw_node){.key = start, .tie = start};
    chunk->by_size = (pw_node){.key = chunk->size, .tie = start};
    pw_tree_insert(&pw_chunks.all, &chunk->by_address);
    pw_chunks_give(chunk->first);
    pw_count_up(reserved_bytes(chunk->tier), chunk->size);
    pw_count_up(&pw_chunks.stats.pinned_chunks, chunk->tier == PW_PINNED);
}

static void delist(pw_chunk *chunk) {
    pw_tree_remove(&pw_chunks.all, &chunk->by_address);
    pw_chunks_carve(chunk->first, chunk->first->start, chunk->size);
    pw_count_down(reserved_bytes(chunk->tier), chunk->size);
    pw_count_down(&pw_chunks.stats.pinned_chunks, chunk->tier == PW_PINNED);
}

static void forget(pw_chunk *chunk) {
    pw_chunks.committed[chunk->tier] -= chunk->size;
    pw_free_list_put(&pw_chunks.ranges, chunk->first);
    free(chunk);
}

pageweave_status pw_chunks_add(pw_tier tier, size_t size, size_t block_size) {
    pw_chunk *chunk = malloc(sizeof *chunk);
    if (!chunk || !pw_ranges_reserve(&pw_chunks.ranges, 1)) {
        free(chunk);
        return PW_NO_METADATA();
    }
    *chunk = (pw_chunk){
        .first = pw_free_list_take(&pw_chunks.ranges),
        .size = size,
        .tier = tier,
        .holes = &pw_chunks.holes[tier][pw_is_small_block(block_size) ? 0 : size_class(size)]};
    pw_chunks.committed[tier] += size;

    void *memory = NULL;
    pw_unlock(&pw_host_lock);
    pageweave_status status = obtain(chunk, &memory);
    pw_lock(&pw_host_lock);

    bool granted = status == PAGEWEAVE_OK;
    if (tier == PW_PINNED) {
        (granted ? pw_budget_granted : pw_budget_refused)(&pw_chunks.budget,
                                                          pw_chunks.committed[tier] - size, size);
        pw_chunks.stats.refused_pins += !granted;
    }
    *chunk->first = (pw_range){.start = (uintptr_t)memory, .size = size, .span = chunk};
    (granted ? enlist : forget)(chunk);
    return status;
}

bool pw_chunk_is_idle(const pw_chunk *chunk) {
    return chunk->first->holes && pw_range_fills_span(chunk->first);
}

pageweave_status pw_chunks_remove(pw_chunk *chunk) {
    delist(chunk);
    pw_unlock(&pw_host_lock);
    pageweave_status status = give_back(chunk);
    pw_lock(&pw_host_lock);
    (status == PAGEWEAVE_OK ? forget : enlist)(chunk);
    return status;
}

pageweave_status pw_chunks_shed(pw_tier tier, size_t target) {
    while (pw_chunks.committed[tier] > target && pw_chunks.idle[tier])
        PW_TRY(
            pw_chunks_remove(PW_RECORD_OF(pw_tree_first(pw_chunks.idle[tier]), pw_chunk, by_size)));
    return PAGEWEAVE_OK;
}

pageweave_status pw_chunks_validate(size_t *taken) {
    size_t reserved[PW_TIERS] = {0}, idle[PW_TIERS] = {0}, in_holes = 0;
    uint64_t classes[PW_TIERS] = {0};
    *taken = 0;
    for (pw_node *node = pw_tree_first(pw_chunks.all); node;
         node = pw_tree_next(pw_chunks.all, node)) {
        const pw_chunk *chunk = (pw_chunk *)node;
        size_t before = *taken;
        PW_TRY(pw_span_validate(chunk->first, chunk->size, taken));
        reserved[chunk->tier] += chunk->size;
        idle[chunk->tier] += *taken == before ? chunk->size : 0;
        uint64_t class_bit = (uint64_t)1 << (chunk->holes - pw_chunks.holes[chunk->tier]);
        if (!(classes[chunk->tier] & class_bit)) {
            PW_TRY(pw_holes_validate(chunk->holes));
            in_holes += chunk->holes->bytes;
        }
        classes[chunk->tier] |= class_bit;
    }
    PW_VERIFY(*taken + in_holes == reserved[PW_PINNED] + reserved[PW_PAGEABLE]);
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS; tier++) {
        PW_VERIFY(reserved[tier] == (size_t)reserved_bytes(tier)->current);
        PW_VERIFY(idle[tier] == pw_chunks.idle_bytes[tier]);
    }
    return PAGEWEAVE_OK;
}
