#include "tests/c/keeper.h"

#include <stdatomic.h>

static pageweave_status allocate_for(tensor *owner, CUstream stream, unsigned flags) {
    return pageweave_allocate(&owner->block, owner->size, device_in_use(), stream,
                              PAGEWEAVE_PERMANENT_STREAM | flags);
}

static void free_block(tensor *owner) {
    OK(pageweave_release(owner->block));
    owner->block = NULL;
}

static pageweave_status attend(tensor *meant, pageweave_errand errand, CUstream stream) {
    pageweave_status status = PAGEWEAVE_OK;
    if (errand == PAGEWEAVE_RELEASE) {
        status = pageweave_parcel_release(meant->parcel);
        if (status == PAGEWEAVE_OK)
            free_block(meant);
    } else if (errand == PAGEWEAVE_FETCH) {
        if (allocate_for(meant, stream, PAGEWEAVE_OPTIONAL) == PAGEWEAVE_OK)
            status = pageweave_parcel_fetch(meant->parcel, meant->block, stream);
        if (status != PAGEWEAVE_OK)
            free_block(meant);
    } else if (errand == PAGEWEAVE_SEND || !meant->busy) {
        status = pageweave_parcel_send(meant->parcel, meant->block, stream);
    }
    return status == PAGEWEAVE_OUT_OF_HOST_MEMORY ? PAGEWEAVE_OK : status;
}

pageweave_status run_errands(pageweave_ledger *ledger, CUstream stream) {
    pageweave_status status = PAGEWEAVE_OK;
    pageweave_errand errand = PAGEWEAVE_NO_ERRAND;
    for (uint64_t tag = 0; !status && (errand = pageweave_next_errand(ledger, &tag));)
        status = attend((tensor *)tag, errand, stream);
    return status;
}

static uint64_t *words_of(const tensor *owner, bool writes, CUstream stream) {
    launch(owner->block, owner->size, writes, stream);
    return owner->block;
}

pageweave_status save(tensor *made, pageweave_ledger *ledger, size_t size,
                      pageweave_urgency urgency, CUstream stream) {
    static atomic_uint_fast64_t serial;
    *made = (tensor){.size = size, .mark = ++serial << 32, .busy = made->busy};
    pageweave_status status = allocate_for(made, stream, 0);
    if (status != PAGEWEAVE_OK)
        return status;
    uint64_t *words = words_of(made, true, stream);
    for (size_t i = 0; i < size / sizeof *words; i++)
        words[i] = made->mark + i;
    status = pageweave_parcel_open(&made->parcel, ledger, size, (uintptr_t)made);
    if (status == PAGEWEAVE_OK)
        status = pageweave_parcel_save(made->parcel, urgency, made->mark, 0);
    return status == PAGEWEAVE_OK ? run_errands(ledger, stream) : status;
}

pageweave_status claim(tensor *saved, pageweave_ledger *ledger, CUstream stream) {
    saved->busy = true;
    pageweave_status status = saved->block ? PAGEWEAVE_OK : allocate_for(saved, stream, 0);
    if (status != PAGEWEAVE_OK)
        return status;
    status = pageweave_parcel_claim(saved->parcel, saved->block, stream);
    if (status != PAGEWEAVE_OK) {
        free_block(saved);
        return status;
    }
    const uint64_t *words = words_of(saved, false, stream);
    for (size_t i = 0; i < saved->size / sizeof *words; i++)
        if (words[i] != saved->mark + i)
            ck_abort_msg("word %zu of a tensor of %zu bytes came back wrong", i, saved->size);
    return run_errands(ledger, stream);
}

void discard(tensor *saved) {
    pageweave_parcel_close(saved->parcel);
    free_block(saved);
    *saved = (tensor){0};
}

pageweave_ledger *new_ledger(void) {
    pageweave_ledger *ledger = NULL;
    OK(pageweave_ledger_open(&ledger, device_in_use()));
    return ledger;
}

pageweave_offload_stats offload_stats(void) {
    pageweave_offload_stats stats;
    pageweave_get_offload_stats(&stats, sizeof stats);
    return stats;
}

void answer_shortage(pageweave_ledger *ledger) { run_errands(ledger, NULL); }

pageweave_ledger *new_spilling_ledger(void) {
    pageweave_ledger *ledger = new_ledger();
    pageweave_ledger_answer_shortages(ledger, answer_shortage);
    return ledger;
}
