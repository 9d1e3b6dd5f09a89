#include "offload/chunks.h"

#include <sys/mman.h>
#include <unistd.h>

#define SMALL_BLOCK (128 * PW_KIB)
#define SHARED_CHUNK PW_MIB

pw_holes *pw_chunks_holes(pw_chunks *chunks, pw_tier tier, size_t block_size) {
    return &chunks->holes[tier][block_size >= SMALL_BLOCK];
}

size_t pw_chunk_least(size_t block_size) {
    return pw_round_up(block_size, (size_t)sysconf(_SC_PAGESIZE));
}

size_t pw_chunk_preferred(size_t block_size) {
    return block_size < SMALL_BLOCK ? SHARED_CHUNK : pw_chunk_least(block_size + block_size / 8);
}

pw_chunk *pw_chunks_find(const pw_chunks *chunks, uintptr_t address) {
    pw_chunk *chunk = chunks->list;
    while (chunk && address - chunk->first->start >= chunk->size)
        chunk = chunk->next;
    return chunk;
}

static bool is_idle(const pw_chunk *chunk, pw_tier tier) {
    return chunk->tier == tier && chunk->first->holes && pw_range_fills_span(chunk->first);
}

size_t pw_chunks_idle_bytes(const pw_chunks *chunks, pw_tier tier) {
    size_t bytes = 0;
    for (const pw_chunk *chunk = chunks->list; chunk; chunk = chunk->next)
        bytes += is_idle(chunk, tier) ? chunk->size : 0;
    return bytes;
}

static pageweave_status obtain(pw_chunk *chunk, void **memory) {
    if (chunk->tier == PW_PAGEABLE) {
        *memory =
            mmap(NULL, chunk->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        return *memory != MAP_FAILED ? PAGEWEAVE_OK : PAGEWEAVE_OUT_OF_HOST_MEMORY;
    }
    PW_TRY(pw_context_any(&chunk->context));
    PW_TRY(pw_context_enter(chunk->context));
    pageweave_status status = PW_CALL(host_alloc, memory, chunk->size,
                                      CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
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
    pageweave_status status = PW_CALL(host_free, memory);
    pw_context_leave();
    return status;
}

static pageweave_counter *held_bytes(pw_chunks *chunks, pw_tier tier) {
    return tier == PW_PINNED ? &chunks->stats.pinned_bytes : &chunks->stats.pageable_bytes;
}

/* The statistics follow the list, so that they agree whenever the lock is released. */
static void enlist(pw_chunks *chunks, pw_chunk *chunk) {
    pw_holes_give(&chunks->ranges, chunk->holes, chunk->first, 0);
    chunk->next = chunks->list;
    chunks->list = chunk;
    pw_count_up(held_bytes(chunks, chunk->tier), chunk->size);
    pw_count_up(&chunks->stats.pinned_chunks, chunk->tier == PW_PINNED);
}

/* The cap lies somewhere within the refused request, or is on the size of one request. Halving
 * the distance finds it in a few refusals, and leaves the driver some for its own needs. */
static void lower_limit(pw_chunks *chunks, size_t refused) {
    size_t room = refused >= SHARED_CHUNK ? refused / 2 : 0;
    chunks->pinned_limit = pw_min(chunks->pinned_limit, chunks->committed[PW_PINNED] + room);
    chunks->stats.refused_pins++;
}

pageweave_status pw_chunks_add(pw_chunks *chunks, pw_tier tier, size_t size, size_t block_size) {
    pw_chunk *chunk = malloc(sizeof *chunk);
    if (!chunk || !pw_ranges_reserve(&chunks->ranges, 1)) {
        free(chunk);
        return PW_NO_METADATA();
    }
    *chunk = (pw_chunk){.first = pw_stock_take(&chunks->ranges),
                        .size = size,
                        .tier = tier,
                        .holes = pw_chunks_holes(chunks, tier, block_size)};
    chunks->committed[tier] += size;

    void *memory = NULL;
    pthread_mutex_unlock(&chunks->lock);
    pageweave_status status = obtain(chunk, &memory);
    pthread_mutex_lock(&chunks->lock);

    if (status != PAGEWEAVE_OK) {
        chunks->committed[tier] -= size;
        if (tier == PW_PINNED)
            lower_limit(chunks, size);
        pw_stock_put(&chunks->ranges, chunk->first);
        free(chunk);
        return status;
    }
    *chunk->first = (pw_range){.start = (uintptr_t)memory, .size = size, .span = chunk};
    enlist(chunks, chunk);
    return PAGEWEAVE_OK;
}

static pw_chunk *delist_smallest_idle(pw_chunks *chunks, pw_tier tier) {
    pw_chunk **smallest = NULL;
    for (pw_chunk **link = &chunks->list; *link; link = &(*link)->next)
        if (is_idle(*link, tier) && (!smallest || (*link)->size < (*smallest)->size))
            smallest = link;
    if (!smallest)
        return NULL;
    pw_chunk *chunk = *smallest;
    *smallest = chunk->next;
    pw_holes_carve(&chunks->ranges, chunk->first, chunk->first->start, chunk->size);
    pw_count_down(held_bytes(chunks, tier), chunk->size);
    pw_count_down(&chunks->stats.pinned_chunks, tier == PW_PINNED);
    return chunk;
}

pageweave_status pw_chunks_shed(pw_chunks *chunks, pw_tier tier, size_t target) {
    pw_chunk *chunk = NULL;
    while (chunks->committed[tier] > target && (chunk = delist_smallest_idle(chunks, tier))) {
        pthread_mutex_unlock(&chunks->lock);
        pageweave_status status = give_back(chunk);
        pthread_mutex_lock(&chunks->lock);
        if (status != PAGEWEAVE_OK) {
            enlist(chunks, chunk);
            return status;
        }
        chunks->committed[tier] -= chunk->size;
        pw_stock_put(&chunks->ranges, chunk->first);
        free(chunk);
    }
    return PAGEWEAVE_OK;
}
