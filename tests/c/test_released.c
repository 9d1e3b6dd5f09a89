/* The first release's offload functions, driven by a keeper as its header asks. */
#include "tests/c/storage.h"

typedef struct {
    pageweave_parcel *parcel;
    void *block; /* NULL while away */
    bool busy;
} kept;

static void free_block(kept *owner) {
    OK(pageweave_release(owner->block));
    owner->block = NULL;
}

static void run_errands(pageweave_ledger *ledger) {
    uint64_t tag = 0;
    for (pageweave_errand errand; (errand = pageweave_next_errand(ledger, &tag));) {
        kept *meant = (kept *)tag;
        if (errand == PAGEWEAVE_RELEASE) {
            OK(pageweave_parcel_release(meant->parcel));
            free_block(meant);
        } else if (errand == PAGEWEAVE_FETCH) {
            if (!pageweave_allocate(&meant->block, MIB, 0, NULL, PAGEWEAVE_OPTIONAL))
                OK(pageweave_parcel_fetch(meant->parcel, meant->block, NULL));
        } else if (errand == PAGEWEAVE_SEND || !meant->busy) {
            OK(pageweave_parcel_send(meant->parcel, meant->block, NULL));
        }
    }
}

static pageweave_ledger *new_ledger(void) {
    pageweave_ledger *ledger = NULL;
    OK(pageweave_ledger_open(&ledger, 0));
    return ledger;
}

static void keep(kept *made, pageweave_ledger *ledger, pageweave_urgency urgency) {
    made->block = allocate(MIB, NULL);
    stamp(made->block, MIB, (uintptr_t)made, NULL);
    OK(pageweave_parcel_open(&made->parcel, ledger, MIB, (uintptr_t)made));
    OK(pageweave_parcel_save(made->parcel, urgency, (uintptr_t)made, 0));
    run_errands(ledger);
}

static void claim(kept *saved, pageweave_ledger *ledger) {
    saved->busy = true;
    saved->block = saved->block ? saved->block : allocate(MIB, NULL);
    OK(pageweave_parcel_claim(saved->parcel, saved->block, NULL));
    run_errands(ledger);
    check_stamp(saved->block, MIB, (uintptr_t)saved, NULL);
}

TEST_LOOP(a_keeper_offloads_and_prefetches_as_before, 3) {
    kept saved[24] = {0};
    start("memory:16M", "headroom:0,pinned_limit:8M");
    pageweave_ledger *ledger = new_ledger();
    pageweave_ledger_answer_shortages(ledger, NULL);
    for (int again = 0; again < 2 && _i == PAGEWEAVE_MOVE_WHEN_NEEDED; again++)
        pageweave_ledger_answer_shortages(ledger, run_errands);
    for (int i = 0; i < COUNT(saved); i++) {
        keep(&saved[i], ledger, (pageweave_urgency)_i);
        if (_i == PAGEWEAVE_MOVE_NOW) {
            ck_assert_ptr_nonnull(saved[i].block);
            pageweave_ledger_flush(ledger);
            run_errands(ledger);
            ck_assert_ptr_null(saved[i].block);
        }
    }
    for (int i = COUNT(saved); i--;) {
        claim(&saved[i], ledger);
        OK(pageweave_parcel_close(saved[i].parcel));
        free_block(&saved[i]);
    }
    ck_assert_int_ge(offload_stats().bytes_to_device, 8 * MIB);
    ck_assert_int_le(offload_stats().late_fetches, 1);
}
END_TEST

/* As when another thread sends or claims the parcel between an errand and its keeper's answer. */
TEST_LOOP(a_send_that_was_overtaken_does_nothing, 4) {
    static const struct {
        bool sent, released, claimed;
    } meanwhile[] = {{.sent = true},
                     {.sent = true, .released = true},
                     {.sent = true, .claimed = true},
                     {.claimed = true}};
    kept saved = {.busy = true};
    start("", "");
    pageweave_ledger *ledger = new_ledger();
    keep(&saved, ledger, PAGEWEAVE_MOVE_WHEN_IDLE);
    if (meanwhile[_i].sent)
        OK(pageweave_parcel_send(saved.parcel, saved.block, NULL));
    for (int again = 0; again < 2 * meanwhile[_i].released; again++)
        OK(pageweave_parcel_release(saved.parcel));
    if (meanwhile[_i].claimed)
        claim(&saved, ledger);
    int64_t moved = offload_stats().bytes_to_host;
    OK(pageweave_parcel_send(saved.parcel, saved.block, NULL));
    ck_assert_int_eq(offload_stats().bytes_to_host, moved);
    claim(&saved, ledger);
}
END_TEST

TEST_LOOP(a_keeper_may_have_the_data_after_all, 2) {
    kept saved = {0};
    start("", "");
    pageweave_ledger *ledger = new_ledger();
    keep(&saved, ledger, PAGEWEAVE_MOVE_NOW);
    OK(pageweave_parcel_release(saved.parcel));
    OK(_i ? pageweave_parcel_claim(saved.parcel, NULL, NULL)
          : pageweave_parcel_save(saved.parcel, PAGEWEAVE_MOVE_NOW, 0, PAGEWEAVE_UNCHANGED));
    run_errands(ledger);
    ck_assert_int_eq(offload_stats().bytes_to_host + offload_stats().bytes_to_device, MIB);
    OK(pageweave_parcel_release(saved.parcel));
    free_block(&saved);
    claim(&saved, ledger);
}
END_TEST

TEST(calls_out_of_turn_are_refused) {
    pageweave_parcel *parcel = NULL;
    start("", "");
    pageweave_ledger *ledger = new_ledger();
    void *block = allocate(MIB, NULL);
    ck_assert_int_eq(pageweave_parcel_open(&parcel, ledger, 0, 0), PAGEWEAVE_INVALID_ARGUMENT);
    OK(pageweave_parcel_open(&parcel, ledger, MIB, 0));
    ck_assert_int_eq(pageweave_parcel_send(parcel, block, NULL), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_parcel_fetch(parcel, block, NULL), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_parcel_release(parcel), PAGEWEAVE_OUT_OF_HOST_MEMORY);
    OK(pageweave_parcel_close(parcel));
    ck_assert_int_eq(pageweave_ledger_open(&ledger, 7), PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST
