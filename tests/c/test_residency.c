/* The manager's states and policy, and the order of a buffer's streams. */
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "offload/residency/manager.h"
#include "tests/c/storage.h"

static const pageweave_save now = {.urgency = PAGEWEAVE_MOVE_NOW},
                            when_idle = {.urgency = PAGEWEAVE_MOVE_WHEN_IDLE},
                            when_needed = {.urgency = PAGEWEAVE_MOVE_WHEN_NEEDED};
static const char *const caps[] = {"", "pinned:3M", "pinned:0"};

static pageweave_manager *start_small(const char *card) {
    simgpu_configure("memory:16M");
    start(card, "headroom:0");
    said();
    return new_manager();
}

/* Evicts all that is idle, and writes over the memory. */
static void squeeze(CUstream stream) {
    void *all = allocate(16 * MIB, stream);
    stamp(all, 16 * MIB, 0, stream);
    OK(pageweave_release(all));
}

/* The side stream saves it first, or says nothing but that it was current. It reads or writes. */
TEST_LOOP(eviction_follows_every_stream_and_every_user_waits, 4 * COUNT(caps)) {
    bool announced = _i & 1, writes = _i & 2;
    static tensor shared;
    pageweave_manager *manager = start_small(caps[_i / 4]);
    CUstream side = new_stream();
    OK(make(&shared, manager, 4 * MIB, NULL));
    order(NULL, side);
    OK(announced ? save_again(&shared, when_needed, side) : pageweave_switch_stream(0, NULL, side));
    touch(&shared, writes, side);
    if (!announced)
        OK(pageweave_switch_stream(0, side, NULL));
    OK(save_again(&shared, when_needed, NULL));
    drop(&shared);
    squeeze(NULL);
    OK(acquire(&shared, NULL));
    OK(acquire(&shared, side));
    squeeze(NULL);
    OK(acquire(&shared, side));
    ck_assert_int_eq(offload_stats().bytes_to_device, 8 * MIB);
}
END_TEST

TEST_LOOP(no_change_to_saved_data_is_missed, COUNT(caps)) {
    static tensor input;
    pageweave_manager *manager = start_small(caps[_i]);
    OK(make(&input, manager, 4 * MIB, NULL));
    OK(save_again(&input, now, NULL));
    OK(pageweave_manager_flush(manager, NULL));
    ck_assert_int_eq(offload_stats().bytes_to_host, 0);
    touch(&input, true, NULL);
    drop(&input);
    squeeze(NULL);

    OK(pageweave_buffer_acquire(input.buffer, NULL, PAGEWEAVE_PERMANENT_STREAM));
    take(&input);
    OK(pageweave_buffer_release(input.buffer, NULL, PAGEWEAVE_PERMANENT_STREAM));
    touch(&input, false, NULL);
    touch(&input, true, NULL);
    drop(&input);
    squeeze(NULL);
    OK(acquire(&input, NULL));
    ck_assert_int_eq(offload_stats().bytes_to_device, 8 * MIB);
}
END_TEST

TEST_LOOP(a_dropped_input_leaves_once_operators_have_hidden_its_copy, 2) {
    static tensor mask, input;
    pageweave_manager *manager = start_small("");
    OK(make(&mask, manager, MIB, NULL));
    OK(save_again(&mask, when_idle, NULL));
    OK(make(&input, manager, _i ? 8 * MIB : MIB, NULL));
    OK(save_again(&input, now, NULL));
    OK(pageweave_manager_flush(manager, NULL));
    drop(&input);
    drop(&mask);
    OK(pageweave_manager_advance(manager, NULL));
    ck_assert_int_eq(offload_stats().bytes_to_host, input.size);
    int operators = 0;
    for (; input.owners && operators < 100; operators++)
        OK(pageweave_manager_advance(manager, NULL));
    ck_assert_int_eq(operators, _i ? 32 : 8);
    ck_assert_int_eq(offload_stats().bytes_to_host, input.size);
    OK(acquire(&input, NULL));
}
END_TEST

TEST(a_retained_graph_leaves_again_though_backward_may_write_to_it) {
    static tensor saved[12];
    pageweave_manager *manager = start_small("");
    for (int i = 0; i < COUNT(saved); i++)
        OK(save(&saved[i], manager, MIB, PAGEWEAVE_MOVE_NOW, NULL));
    for (int i = 3 * COUNT(saved); i--;)
        OK(acquire(&saved[i % COUNT(saved)], NULL));
    /* Only the first of each pass is not prefetched. */
    ck_assert_int_eq(offload_stats().late_fetches, 3);
    ck_assert_int_le(device_stats().blocks[PAGEWEAVE_ALL].peak, 5);
}
END_TEST

/* The stream is still current, or has been left. It is destroyed with its work unfinished. */
TEST_LOOP(an_unknown_stream_is_waited_for, 2) {
    static tensor saved;
    pageweave_manager *manager = start_small("");
    OK(make(&saved, manager, 4 * MIB, NULL));
    OK(save_again(&saved, when_needed, NULL));
    for (int restored = 0; restored < 2; restored++) {
        CUstream foreign = new_stream();
        order(NULL, foreign);
        OK(pageweave_switch_stream(0, NULL, PAGEWEAVE_UNKNOWN_STREAM));
        touch(&saved, true, foreign);
        if (_i)
            OK(pageweave_switch_stream(0, PAGEWEAVE_UNKNOWN_STREAM, NULL));
        DRIVER(cuStreamDestroy(foreign));
        drop(&saved);
        if (restored)
            discard(&saved);
        squeeze(NULL);
        if (!restored) {
            OK(acquire(&saved, NULL));
            take(&saved);
        }
    }
}
END_TEST

TEST(an_unknown_stream_costs_one_synchronisation_and_spoils_no_capture) {
    static tensor saved[4];
    pageweave_manager *manager = start_small("");
    CUstream captured = new_stream();
    int64_t before = counter("cuCtxSynchronize");
    OK(pageweave_switch_stream(0, PAGEWEAVE_UNKNOWN_STREAM, NULL));
    for (int i = 0; i < COUNT(saved); i++)
        OK(save(&saved[i], manager, MIB, PAGEWEAVE_MOVE_NOW, NULL));
    OK(acquire(&saved[0], NULL));
    ck_assert_int_eq(counter("cuCtxSynchronize"), before + 1);

    OK(pageweave_switch_stream(0, PAGEWEAVE_UNKNOWN_STREAM, captured));
    DRIVER(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
    discard(&saved[0]);
    OK(pageweave_manager_flush(manager, NULL));
    DRIVER(cuStreamEndCapture(captured, &(CUgraph){NULL}));
    ck_assert_int_eq(counter("cuCtxSynchronize"), before + 1);
}
END_TEST

TEST_LOOP(a_stream_may_be_destroyed_before_its_buffers, 2) {
    tensor saved = {.transient = true};
    pageweave_manager *manager = start_small(_i ? "driver:11080" : "");
    CUstream foreign = new_stream();
    OK(make(&saved, manager, 4 * MIB, foreign));
    OK(save_again(&saved, when_needed, foreign));
    OK(save_again(&saved, when_needed, foreign));
    touch(&saved, false, foreign);
    drop(&saved);
    DRIVER(cuStreamDestroy(foreign));
    squeeze(NULL);
    foreign = new_stream();
    OK(acquire(&saved, foreign));
    DRIVER(cuStreamDestroy(foreign));
    discard(&saved);
    squeeze(NULL);
}
END_TEST

TEST(data_that_several_nodes_saved_stays_between_them) {
    static tensor earlier[3], shared;
    pageweave_manager *manager = start_small("");
    for (int i = 0; i < COUNT(earlier); i++)
        OK(save(&earlier[i], manager, MIB, PAGEWEAVE_MOVE_NOW, NULL));
    OK(save(&shared, manager, MIB, PAGEWEAVE_MOVE_NOW, NULL));
    /* The second save finds it evicted, and fetches it. */
    OK(save_again(&shared, now, NULL));
    OK(pageweave_manager_flush(manager, NULL));
    OK(acquire(&shared, NULL));
    for (int i = COUNT(earlier); i--;)
        OK(acquire(&earlier[i], NULL));
    ck_assert_ptr_nonnull(shared.owners);
    OK(acquire(&shared, NULL));
    ck_assert_int_eq(offload_stats().bytes_to_device, 5 * MIB);
}
END_TEST

/* The feeds keep different clocks, so the policy ranks such buffers badly, but it loses none. */
TEST(a_manager_may_have_saved_and_paged_buffers_but_no_buffer_is_both) {
    static tensor saved, paged;
    pageweave_manager *manager = start_small("");
    OK(make(&paged, manager, 4 * MIB, NULL));
    OK(save(&saved, manager, 4 * MIB, PAGEWEAVE_MOVE_WHEN_NEEDED, NULL));
    for (int round = 0; round < 3; round++) {
        pageweave_manager_begin_operator(manager, 1);
        OK(pageweave_buffer_access(paged.buffer, 2, NULL, PAGEWEAVE_PERMANENT_STREAM));
        if (round)
            take(&paged);
        touch(&paged, false, NULL);
        drop(&paged);
        pageweave_buffer_leave(paged.buffer);
        squeeze(NULL);
        OK(acquire(&saved, NULL));
    }
    ck_assert_int_eq(pageweave_buffer_access(saved.buffer, 2, NULL, 0), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(acquire(&paged, NULL), PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST

TEST(what_the_script_kept_is_not_fetched_and_holds_no_prefetch_up) {
    static tensor saved[4];
    pageweave_manager *manager = start_small("");
    for (int i = 0; i < COUNT(saved); i++) {
        OK(make(&saved[i], manager, MIB, NULL));
        OK(save_again(&saved[i], now, NULL));
        if (i != 2)
            drop(&saved[i]);
        OK(pageweave_manager_flush(manager, NULL));
    }
    touch(&saved[2], true, NULL);
    for (int i = COUNT(saved); i--;)
        OK(acquire(&saved[i], NULL));
    ck_assert_int_eq(offload_stats().bytes_to_device, 3 * MIB);
    ck_assert_int_eq(offload_stats().late_fetches, 1);
}
END_TEST

TEST_LOOP(a_close_does_not_wait_for_the_card, COUNT(caps)) {
    static tensor saved;
    pageweave_manager *manager = start_small(caps[_i]);
    simgpu_configure("schedule:clock");
    OK(make(&saved, manager, 12 * MIB, NULL));
    DRIVER(simgpu_charge(0, NULL, 1e14, false, 0));
    drop(&saved);
    OK(save_again(&saved, when_idle, NULL));
    ck_assert_int_eq(offload_stats().bytes_to_host, 12 * MIB);
    discard(&saved);
    ck_assert_int_eq(offload_stats().stalled_nanoseconds, 0);
    squeeze(NULL);
}
END_TEST

static void end_capture(CUstream stream) { DRIVER(cuStreamEndCapture(stream, &(CUgraph){NULL})); }

/* The capture is strict, and is another thread's as far as the simulator can tell. */
TEST_LOOP(transfers_do_not_spoil_a_capture, COUNT(caps)) {
    static tensor saved[3];
    pageweave_manager *manager = start_small(caps[_i]);
    CUstream captured = new_stream(), busy = new_stream();
    for (int i = 0; i < COUNT(saved); i++)
        OK(make(&saved[i], manager, 4 * MIB, busy));
    DRIVER(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (int i = 0; i < COUNT(saved); i++) {
        OK(save_again(&saved[i], when_idle, busy));
        drop(&saved[i]);
    }
    OK(pageweave_manager_flush(manager, busy));
    end_capture(captured);
    ck_assert_int_eq(offload_stats().bytes_to_host, 12 * MIB);
    for (int i = COUNT(saved); i--;)
        OK(acquire(&saved[i], busy));
}
END_TEST

TEST(a_graph_keeps_what_it_uses_and_cannot_have_what_is_evicted) {
    static tensor evicted, leaving, waiting;
    pageweave_manager *manager = start_small("");
    CUstream stream = new_stream();
    OK(save(&evicted, manager, MIB, PAGEWEAVE_MOVE_NOW, stream));
    OK(make(&leaving, manager, MIB, stream));
    drop(&leaving);
    OK(save_again(&leaving, when_idle, stream));
    OK(save(&waiting, manager, MIB, PAGEWEAVE_MOVE_WHEN_IDLE, stream));
    OK(pageweave_switch_stream(0, NULL, stream));

    DRIVER(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(pageweave_manager_flush(manager, NULL));
    ck_assert_int_eq(offload_stats().bytes_to_host, 2 * MIB);
    ck_assert_int_eq(acquire(&evicted, stream), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "being captured");
    OK(acquire(&leaving, stream));
    end_capture(stream);
    ck_assert_ptr_null(pageweave_malloc(16 * MIB, 0, NULL));
    ck_assert(leaving.owners && !waiting.owners);
    OK(acquire(&evicted, stream));
}
END_TEST

/* An audit recounts every buffer at every step, which is too slow for these counts. */
#if PW_DEBUG < 2
static size_t questions;

static void *count_and_locate(void *storage, int only_if_idle) {
    questions++;
    return storage_owner.locate(storage, only_if_idle);
}

/* Each layer saves a weight that stays in use, and an activation for which the card has no room. */
static double questions_for_each(size_t layers) {
    pageweave_owner owner = storage_owner;
    pageweave_manager *manager = NULL;
    owner.locate = count_and_locate;
    OK(pageweave_manager_open(&manager, 0, &owner, sizeof owner));
    tensor *saved = calloc(2 * layers, sizeof *saved);
    questions = 0;
    for (size_t i = 0; i < 2 * layers; i++) {
        OK(make(&saved[i], manager, i % 2 ? 64 * KIB : 8, NULL));
        OK(save_again(&saved[i], when_needed, NULL));
        if (i % 2)
            drop(&saved[i]);
    }
    for (size_t i = 2 * layers; i--;) {
        OK(acquire(&saved[i], NULL));
        discard(&saved[i]);
    }
    free(saved);
    return (double)questions / (double)layers;
}

TEST(ten_times_the_weights_cost_little_more_for_each) {
    start("memory:8M,schedule:eager", "headroom:0");
    double few = questions_for_each(1000);
    ck_assert_double_le(questions_for_each(10000), 1.5 * few);
}
END_TEST
#endif

TEST(mistakes_are_refused) {
    pageweave_manager *manager = start_small("");
    pageweave_buffer *buffer = NULL;
    static tensor saved;
    ck_assert_int_eq(pageweave_abi_version(), PAGEWEAVE_ABI_VERSION);
    ck_assert_str_eq(pageweave_version(), PAGEWEAVE_VERSION);
    ck_assert_int_eq(pageweave_buffer_open(&buffer, manager, 0, NULL), PAGEWEAVE_INVALID_ARGUMENT);
    OK(save(&saved, manager, MIB, PAGEWEAVE_MOVE_NOW, NULL));
    void *all = allocate(16 * MIB, NULL);
    ck_assert_int_eq(acquire(&saved, NULL), PAGEWEAVE_OUT_OF_DEVICE_MEMORY);
    OK(pageweave_release(all));
    OK(acquire(&saved, NULL));
    ck_assert_int_eq(pageweave_manager_open(&manager, 0, &storage_owner, sizeof storage_owner + 8),
                     PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "another pageweave.h");
    ck_assert_int_eq(
        pageweave_manager_open(&manager, 0, &(pageweave_owner){0}, sizeof storage_owner),
        PAGEWEAVE_INVALID_ARGUMENT);
    for (int device = -1; device < 100; device += 100)
        ck_assert_int_eq(pageweave_switch_stream(device, NULL, NULL), PAGEWEAVE_INVALID_ARGUMENT);
    uintptr_t handle = 16;
    while (pageweave_switch_stream(1, (CUstream)handle, (CUstream)(handle + 8)) == PAGEWEAVE_OK)
        handle += 8;
    CONTAINS(pageweave_last_error(), "more than 256 streams");
}
END_TEST

TEST_LOOP(the_validator_recounts_the_states, 6) {
    static tensor saved, stray;
    pageweave_manager *manager = start_small("");
    OK(make(&stray, manager, MIB, NULL));
    OK(save(&saved, manager, MIB, PAGEWEAVE_MOVE_NOW, NULL));
    pageweave_buffer *buffer = saved.buffer, right = *buffer;
    pw_queues queues = manager->queues;
    pw_node **evicted = buffer->entry.queue;
    const char *words[] = {"memcmp", "queue_for", "pw_tree_from", "in_queues", "copy", "pending"};
    manager->queues.totals[PW_LAZY][PW_CLEAN].bytes += _i == 0;
    buffer->entry.wired = _i == 1;
    *evicted = _i == 2 ? NULL : *evicted;
    manager->queues.deferred = _i == 3 ? &stray.buffer->entry.queued : NULL;
    buffer->copy = _i == 4 ? NULL : buffer->copy;
    if (_i == 5)
        OK(pw_host_copy_restore(buffer->copy, allocate(MIB, NULL), NULL));
    ck_assert_int_eq(pageweave_validate(), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), words[_i]);
    if (_i == 5)
        OK(pw_host_copy_join(buffer->copy, NULL));
    *buffer = right;
    manager->queues = queues;
}
END_TEST

static void evict_what_is_dirty(void *unused) {
    pw_queues queues = {0};
    pw_entry entry;
    (void)unused;
    pw_queues_add(&queues, &entry, MIB);
    pw_queues_lease(&queues, &entry);
    pw_queues_move(&queues, &entry, PW_EVICTED);
}

TEST(a_transition_that_the_table_lacks_aborts) {
    said();
    ck_assert_int_eq(WTERMSIG(in_child(evict_what_is_dirty, NULL)), SIGABRT);
    CONTAINS(said(), "internal error in pw_queues_move");
}
END_TEST

/* A chain saves its buffers and wants them back in reverse. Belady's rule then moves the oldest,
 * and only as many as do not fit. There is no driver here. */
TEST(the_policy_alone_moves_what_beladys_rule_does) {
    enum { CHAIN = 100, FITTING = 60 };
    static pw_entry chain[CHAIN];
    pw_queues queues = {.clock = {.horizon = CHAIN}};
    size_t resident = 0;
    for (size_t i = 0; i < CHAIN; i++) {
        while (resident == FITTING) {
            pw_action action = pw_policy(&queues, (pw_room){.shortage = MIB});
            pw_queues_lease(&queues, action.entry);
            pw_queues_move(&queues, action.entry, action.entry->state + 1);
            pw_queues_return(&queues, action.entry);
            resident -= action.entry->state == PW_EVICTED;
        }
        pw_queues_add(&queues, &chain[i], MIB);
        pw_queues_lease(&queues, &chain[i]);
        queues.clock.now = chain[i].next_use = CHAIN - i;
        pw_queues_return(&queues, &chain[i]);
        resident++;
    }
    OK(pw_queues_validate(&queues));
    for (size_t i = 0; i < CHAIN; i++)
        ck_assert_int_eq(chain[i].state, i < CHAIN - FITTING ? PW_EVICTED : PW_DIRTY);
    ck_assert_int_eq(counter("cuInit"), 0);
}
END_TEST
