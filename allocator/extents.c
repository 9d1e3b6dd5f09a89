/* The memory reserved, piece by piece, for snapshots. */
#include "allocator/device.h"
#include "allocator/live.h"

typedef struct {
    pageweave_extent *extents;
    size_t capacity, count;
} listing;

static void add(listing *out, pageweave_extent extent) {
    if (out->count < out->capacity)
        out->extents[out->count] = extent;
    out->count++;
}

static void add_block(listing *out, const pw_block *block, pageweave_extent_state state) {
    CUstream stream = block->stream->handle;
    size_t size = pw_backed_size(block);
    bool small = pw_slab_of(block);
    if (size)
        add(out, (pageweave_extent){block->address, size, pw_min(size, block->requested), stream,
                                    state, small});
}

static void add_holes(listing *out, const pw_holes *holes, CUstream stream, bool small) {
    for (const pw_range *hole = pw_holes_fit(holes, 0); hole; hole = pw_holes_next(hole))
        add(out, (pageweave_extent){hole->start, hole->size, 0, stream, PAGEWEAVE_FREE, small});
}

/* What a home has on the GPU beyond its blocks. */
static void add_homes(listing *out, pw_node *homes) {
    for (pw_node *node = pw_tree_first(homes); node; node = pw_tree_next(homes, node)) {
        const pw_home *home = (const pw_home *)node;
        size_t spare = home->backing.page.created && !home->backing.on_host ? home->size : 0;
        for (const pw_block *block = home->blocks; block; block = block->next_in_home)
            spare = pw_saturating_sub(spare, block->size);
        if (spare)
            add(out, (pageweave_extent){home->start + home->size - spare, spare, 0, NULL,
                                        PAGEWEAVE_FREE, false});
    }
}

size_t pageweave_list_extents(int device, pageweave_extent *extents, size_t capacity) {
    listing out = {.capacity = capacity};
    out.extents = extents;
    pw_device *owner = pw_device_peek(device);
    if (!owner)
        return 0;
    pw_lock(&owner->lock);
    for (const pw_block *block = NULL; (block = pw_live_next(&owner->live, block));)
        add_block(&out, block, PAGEWEAVE_LIVE);
    for (const pw_uses *uses = owner->pending.first; uses; uses = uses->next_pending)
        add_block(&out, (const pw_block *)uses, PAGEWEAVE_WAITING);
    for (const pw_block *block = owner->homes.leaving; block; block = block->next_live)
        add_block(&out, block, PAGEWEAVE_WAITING);
    add_homes(&out, owner->homes.by_address);
    add_holes(&out, &owner->common, NULL, false);
    for (const pw_stream *stream = owner->streams; stream; stream = stream->next) {
        add_holes(&out, &stream->holes, stream->handle, false);
        for (pw_slab_kind kind = 0; kind < PW_SLAB_KINDS; kind++)
            add_holes(&out, &stream->slab_holes[kind], stream->handle, true);
    }
    pw_unlock(&owner->lock);
    return out.count;
}
