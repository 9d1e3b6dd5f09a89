#include "allocator/live.h"

enum { FEWEST_CHAINS = 1024 };

static size_t chain_of(const pw_live *live, uintptr_t address) {
    return (size_t)(address / PW_ALIGNMENT * 0x9E3779B97F4A7C15ULL >> 32) & (live->chain_count - 1);
}

static void push(pw_live *live, pw_block *block) {
    pw_block **chain = &live->chains[chain_of(live, block->address)];
    block->next_live = *chain;
    *chain = block;
}

/* Without host memory, the chains just get longer. */
PW_OFF_PATH static bool spread(pw_live *live, size_t chain_count) {
    pw_live wider = {calloc(chain_count, sizeof(pw_block *)), chain_count, live->count};
    if (!wider.chains)
        return false;
    for (pw_block *block = pw_live_next(live, NULL), *next = NULL; block; block = next) {
        next = pw_live_next(live, block);
        push(&wider, block);
    }
    free((void *)live->chains);
    *live = wider;
    return true;
}

bool pw_live_open(pw_live *live) { return spread(live, FEWEST_CHAINS); }

/* The link to the block, or the end of its chain. */
static pw_block **link_to(const pw_live *live, uintptr_t address) {
    pw_block **link = &live->chains[chain_of(live, address)];
    while (*link && (*link)->address != address)
        link = &(*link)->next_live;
    return link;
}

pw_block *pw_live_find(const pw_live *live, uintptr_t address) { return *link_to(live, address); }

void pw_live_add(pw_live *live, pw_block *block) {
    if (++live->count > live->chain_count)
        spread(live, 2 * live->chain_count);
    push(live, block);
}

void pw_live_remove(pw_live *live, const pw_block *block) {
    *link_to(live, block->address) = block->next_live;
    live->count--;
}

pw_block *pw_live_next(const pw_live *live, const pw_block *block) {
    pw_block *next = block ? block->next_live : NULL;
    for (size_t chain = block ? chain_of(live, block->address) + 1 : 0;
         !next && chain < live->chain_count; chain++)
        next = live->chains[chain];
    return next;
}
