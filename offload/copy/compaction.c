#include "offload/copy/compaction.h"

#include "offload/copy/host_slabs.h"

/* Its own holes are of no use to its pieces. */
static bool can_drain(const pw_host_slab *slab, size_t promised) {
    return !slab->is_draining && pw_holes_for(slab->channels)->bytes >= promised + slab->size;
}

static size_t class_of(const pw_host_slab *slab) {
    return slab->channels ? (size_t)slab->channels->context->ordinal : PW_MAX_DEVICES;
}

static double fullness(const pw_host_slab *slab) {
    return (double)slab->stored / (double)slab->size;
}

/* `promised` has the bytes that will move into each class of holes. */
static pw_host_slab *emptiest(const size_t *promised) {
    pw_host_slab *best = NULL;
    for (pw_host_slab *each = pw_slabs.slabs; each; each = each->next)
        if (can_drain(each, promised[class_of(each)]) && (!best || fullness(each) < fullness(best)))
            best = each;
    return best;
}

bool pw_compaction_begin(size_t bytes) {
    size_t promised[PW_MAX_DEVICES + 1] = {0};
    bool has_moves = false;
    pw_lock(&pw_store_lock);
    for (pw_host_slab *slab = NULL; bytes && (slab = emptiest(promised));) {
        pw_host_slab_drain(slab);
        promised[class_of(slab)] += slab->stored;
        has_moves |= slab->stored > 0;
        bytes = pw_saturating_sub(bytes, slab->size);
    }
    pw_unlock(&pw_store_lock);
    return has_moves;
}

static const pw_host_slab *slab_of(const pw_range *piece) { return piece->span; }

bool pw_must_move(const pw_placement *placement) {
    bool must = false;
    pw_lock(&pw_store_lock);
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS; tier++)
        for (const pw_range *piece = placement->pieces[tier]; piece; piece = piece->next_piece)
            must |= slab_of(piece)->is_draining;
    pw_unlock(&pw_store_lock);
    return must;
}

/* NULL if it stays. */
static pw_range *take_replacement(const pw_range *piece) {
    const pw_host_slab *slab = slab_of(piece);
    pw_lock(&pw_store_lock);
    bool moves = slab->is_draining && pw_holes_for(slab->channels)->bytes >= piece->size &&
                 pw_ranges_reserve(&pw_slabs.records, 1);
    pw_range *replacement = moves ? pw_pieces_take(slab->channels, piece->size) : NULL;
    pw_unlock(&pw_store_lock);
    return replacement;
}

/* Returns the last of the new pieces. */
static pw_range *fill(pw_range *replacement, const pw_range *piece) {
    for (uintptr_t source = piece->start;; replacement = replacement->next_piece) {
        memcpy((void *)replacement->start, (const void *)source, replacement->size);
        source += replacement->size;
        if (!replacement->next_piece)
            return replacement;
    }
}

static pageweave_status move_piece(pw_range **link) {
    pw_range *piece = *link, *replacement = take_replacement(piece);
    if (!replacement)
        return PAGEWEAVE_OK;
    /* A copy may still be using either place, the new one for its last owner. */
    pageweave_status status = pw_await_direct_copies(slab_of(piece)->channels);
    if (status == PAGEWEAVE_OK) {
        fill(replacement, piece)->next_piece = piece->next_piece;
        piece->next_piece = NULL;
        *link = replacement;
    }
    pw_store_give(&(pw_placement){.pieces = {status == PAGEWEAVE_OK ? piece : replacement}});
    return status;
}

pageweave_status pw_compaction_move(pw_placement *placement) {
    for (pw_tier tier = PW_PINNED; tier < PW_TIERS; tier++)
        for (pw_range **link = &placement->pieces[tier]; *link; link = &(*link)->next_piece)
            PW_TRY(move_piece(link));
    return PAGEWEAVE_OK;
}

pageweave_status pw_compaction_end(size_t bytes) {
    pw_lock(&pw_store_lock);
    pw_host_slabs_stop_draining();
    pageweave_status status = pw_host_slabs_give_back(false, bytes);
    pw_unlock(&pw_store_lock);
    return status;
}
