/* The store's RAM: slabs leased from the pool. A pinned slab serves one GPU, whose channels'
 * streams order every reuse of it.
 *
 * pw_store_lock guards all of it, and is held in each call. Those that add or give back a slab
 * release it meanwhile. */
#pragma once

#include "offload/copy/channel.h"
#include "offload/host/pool.h"

typedef struct pw_host_slab {
    pw_range *first;
    size_t size, stored;
    const pw_channel *channels; /* NULL if pageable */
    bool is_draining;           /* nothing new is put in it, and what it has is moved out */
    struct pw_host_slab *next;
} pw_host_slab;

typedef struct {
    pw_free_list records;
    pw_host_slab *slabs;
    pw_holes pinned[PW_MAX_DEVICES], pageable, draining;
    size_t committed; /* the ring, the slabs, and those being leased or given back */
    size_t leaving;   /* being given back */
    pthread_cond_t left;
    pageweave_offload_stats stats;
} pw_host_slabs;

extern pw_mutex pw_store_lock;
extern pw_host_slabs pw_slabs;

static inline pw_holes *pw_holes_for(const pw_channel *channels) {
    return channels ? &pw_slabs.pinned[channels->context->ordinal] : &pw_slabs.pageable;
}

bool pw_host_slabs_add(const pw_channel *channels, size_t size);

/* Gives empty slabs back to the machine, until they make `bytes`. */
pageweave_status pw_host_slabs_give_back(bool only_pageable, size_t bytes);

/* Takes pieces from holes that hold enough, given one spare record. */
pw_range *pw_pieces_take(const pw_channel *channels, size_t size);
void pw_piece_give(pw_range *piece);

void pw_host_slab_drain(pw_host_slab *slab);
void pw_host_slabs_stop_draining(void);

/* Waits until no copy that was queued on the direct streams is running. Hold no lock. */
pageweave_status pw_await_direct_copies(const pw_channel *channels);

pageweave_status pw_host_slabs_validate(void);
