/* Fails each driver call of a scenario in turn, once and from then on; and so each host call. */
#include <sys/wait.h>

#include "tests/c/disk_faults.h"
#include "tests/c/paged.h"
#include "tests/c/storage.h"

enum { KEPT = 4, TENSORS = 5, HOST_FAULT = 0, NO_FAULT_FIRED = 77 };

typedef struct {
    const char *card, *options;
    void (*run)(void);
} scenario;

typedef struct {
    const scenario *scenario;
    unsigned nth;
    bool lasting;
    int error;
} plan;

/* What a scenario leaves, whose contents must have survived. */
static void *kept[KEPT];
static tensor tensors[TENSORS];
static pageweave_manager *manager;
static CUstream other;

static bool succeeds(pageweave_status status) {
    REQUIRE(status == PAGEWEAVE_OK || pageweave_last_error()[0], "a failure has no message");
    OK(pageweave_validate());
    return status == PAGEWEAVE_OK;
}

static void *try_block(size_t size, uint64_t mark, CUstream stream) {
    void *block = NULL;
    if (succeeds(pageweave_allocate(&block, size, 0, stream, 0)))
        stamp(block, size, mark, stream);
    return block;
}

static void fragment(size_t size) {
    void *freed[KEPT];
    for (size_t i = 0; i < KEPT; i++) {
        freed[i] = try_block(size, 0, NULL);
        kept[i] = try_block(4 * MIB, i, NULL);
    }
    for (size_t i = 0; i < KEPT; i++)
        OK(pageweave_release(freed[i]));
}

static void grow_stitch_borrow_wait_and_trim(void) {
    fragment(4 * MIB);
    OK(pageweave_release(try_block(20 * MIB, 0, NULL)));
    OK(pageweave_release(try_block(100, 0, NULL)));
    void *lent = try_block(22 * MIB, 0, other);
    succeeds(pageweave_record_stream(lent, 0, NULL));
    OK(pageweave_release(lent));
    OK(pageweave_release(try_block(24 * MIB, 0, NULL)));
    succeeds(pageweave_empty_cache());
}

static void refit_and_evict(void) {
    fragment(10 * MIB);
    for (size_t i = 0; i < 3; i++) {
        OK(pageweave_release(try_block((32 + 2 * i) * MIB, 0, NULL)));
        void *in_the_way = try_block(2 * MIB, 0, NULL);
        cuCtxSynchronize();
        OK(pageweave_release(try_block(32 * MIB, 0, NULL)));
        OK(pageweave_release(in_the_way));
    }
    succeeds(pageweave_enable_peer(0, 1));
}

/* The lasting zone, a margin, and then the series zone. */
static void take_slack(void) {
    void *hole = try_block(32 * MIB, 0, NULL), *last = NULL;
    kept[0] = try_block(4 * MIB, 0, NULL);
    OK(pageweave_release(hole));
    OK(pageweave_release(try_block(64 * MIB, 0, NULL)));
    OK(pageweave_release(try_block(100, 0, NULL)));
    kept[1] = try_block(4 * MIB, 1, NULL);
    OK(pageweave_release(try_block(64 * MIB, 0, NULL)));
    OK(pageweave_release(kept[1]));
    kept[1] = NULL;
    for (size_t size = 6 * MIB; size <= 42 * MIB; size += 9 * MIB) {
        void *next = try_block(size, 0, NULL);
        OK(pageweave_release(last));
        last = next;
    }
    OK(pageweave_release(last));
}

static void pin_and_overflow(void) {
    void *host = NULL;
    for (int round = 0; round < 3; round++) {
        if (!succeeds(pageweave_host_allocate(&host, 12 * MIB)))
            continue;
        succeeds(pageweave_host_record_stream(host, 0, other));
        OK(pageweave_host_release(host));
    }
    succeeds(pageweave_host_empty_cache());
    fragment(4 * MIB);
    succeeds(pageweave_record_stream(kept[KEPT - 1], 0, other));
}

/* The second stream saves each tensor too, and is the first to acquire it. */
static void save_and_acquire(pageweave_urgency urgency, size_t size, CUstream second) {
    if (!succeeds(pageweave_manager_open(&manager, 0, &storage_owner, sizeof storage_owner)))
        return;
    for (tensor *each = tensors; each < tensors + TENSORS; each++) {
        each->transient = (each - tensors) % 2;
        if (succeeds(make(each, manager, size, second)))
            for (int again = 0; again <= !!second; again++)
                succeeds(
                    save_again(each, (pageweave_save){.urgency = urgency}, again ? NULL : second));
        drop(each);
        if (urgency != PAGEWEAVE_MOVE_WHEN_NEEDED)
            succeeds(pageweave_manager_flush(manager, NULL));
    }
    for (size_t i = TENSORS; i-- > 2;)
        if (tensors[i].buffer && succeeds(acquire(&tensors[i], second)))
            discard(&tensors[i]);
    succeeds(pageweave_host_empty_cache());
}

static void offload_and_restore(void) { save_and_acquire(PAGEWEAVE_MOVE_NOW, 640 * KIB, NULL); }

static void spill(void) { save_and_acquire(PAGEWEAVE_MOVE_WHEN_NEEDED, MIB, NULL); }

static void spill_on_two_streams(void) {
    succeeds(pageweave_switch_stream(0, NULL, other));
    save_and_acquire(PAGEWEAVE_MOVE_WHEN_NEEDED, MIB, other);
}

static void copy_without_a_manager(void) {
    pageweave_host_copy *copy = NULL;
    void *block = try_block(2 * MIB, 1, NULL);
    if (block && succeeds(pageweave_write_back(&copy, block, 2 * MIB, 0, NULL)) &&
        succeeds(pageweave_restore(copy, block, NULL)))
        check_stamp(block, 2 * MIB, 1, NULL);
    pageweave_discard(copy);
    simgpu_fail(NULL, 0, false, 0);
    DRIVER(cuCtxSynchronize());
    OK(pageweave_release(block));
}

static void page(void) {
    if (!succeeds(open_pager()))
        return;
    for (size_t i = 0; i < 3; i++)
        succeeds(make_paged(&pageds[i], 1536 * KIB, NULL));
    for (size_t i = 0; i < 7; i++)
        if (pageds[i % 3].size)
            succeeds(use_paged(&pageds[i % 3], 1, NULL, i % 3 ? 0 : PAGEWEAVE_WRITES));
}

/* One lies in a stitched mapping, and both go to host pages. */
static void page_escaped(void) {
    void *hole = try_block(2 * MIB, 0, NULL);
    kept[0] = try_block(4 * MIB, 0, NULL);
    OK(pageweave_release(hole));
    if (!succeeds(open_pager()))
        return;
    for (size_t i = 0; i < 2; i++)
        succeeds(make_paged(&pageds[i], 3 * MIB, NULL));
    for (size_t i = 0; i < 4; i++) {
        if (pageds[i % 2].size)
            succeeds(use_paged(&pageds[i % 2], 1, NULL, PAGEWEAVE_ESCAPES));
        if (i < 3)
            OK(pageweave_release(try_block(8 * MIB, 0, NULL)));
    }
}

/* Two small buffers share a home, to which one is copied and the other fetched. It goes to the host
 * and comes back. */
static void page_promised(void) {
    if (!succeeds(open_pager()))
        return;
    for (size_t i = 0; i < 2; i++)
        if (succeeds(make_paged(&pageds[i], 64 * KIB, NULL)))
            succeeds(pageweave_address_reserve(&pageds[i].promised, 64 * KIB, 0, &(int){0}));
    for (size_t i = 0; i < 3; i++) {
        if (pageds[i % 2].size)
            succeeds(escape_paged(&pageds[i % 2], i < 2 ? PAGEWEAVE_ESCAPES : PAGEWEAVE_WIRES));
        if (!i)
            OK(pageweave_release(try_block(6 * MIB, 0, NULL)));
    }
    if (pageds->size && pageds->buffer)
        succeeds(pageweave_buffer_end_escape(pageds->buffer));
}

/* A lookup, a part, a window of two parts, small rows both ways, and the whole made from its parts.
 */
static void page_rows(void) {
    enum { LOOKUP = PAGEWEAVE_SIDE_BY_SIDE };
    static const size_t offsets[] = {2 * MIB, 0};
    static const struct {
        size_t count, size;
        unsigned flags;
    } uses[] = {{1, 64 * KIB, LOOKUP},      {2, 64 * KIB, 0},      {1, 64 * KIB, PAGEWEAVE_WRITES},
                {2, KIB, PAGEWEAVE_WRITES}, {1, 64 * KIB, LOOKUP}, {2, KIB, LOOKUP}};
    if (!succeeds(open_pager()) || !succeeds(make_paged(pageds, 2 * MIB + 512 * KIB, NULL)))
        return;
    OK(pageweave_release(try_block(8 * MIB, 0, NULL)));
    for (int i = 0; pageds->buffer && i < COUNT(uses); i++) {
        succeeds(use_rows(pageds, (pageweave_rows){offsets, uses[i].count, uses[i].size},
                          i == 4 && !pageds->words ? other : NULL,
                          uses[i].flags | PAGEWEAVE_IN_PASSING));
    }
    if (pageds->buffer)
        succeeds(use_rows(pageds, (pageweave_rows){offsets, 1, 128 * KIB}, NULL, 0));
    succeeds(use_paged(pageds, 1, NULL, 0));
}

/* Slabs keep one copy in three, so that emptying the cache moves some. */
static void page_and_compact(void) {
    if (!succeeds(open_pager()))
        return;
    for (size_t i = 0; i < 6; i++)
        succeeds(make_paged(&pageds[i], 340 * KIB, NULL));
    OK(pageweave_release(try_block(4 * MIB, 0, NULL)));
    for (size_t i = 1; i < 6; i += 1 + (i == 2))
        if (pageds[i].buffer)
            succeeds(use_paged(&pageds[i], 1, NULL, READS));
    succeeds(pageweave_offload_empty_cache());
}

/* RAM has room for one. It writes to the disk, demotes, and reads whole buffers and rows. */
static void page_to_disk(void) {
    static const size_t offsets[] = {KIB};
    if (!succeeds(open_pager()))
        return;
    for (size_t i = 0; i < 4; i++)
        succeeds(make_paged(&pageds[i], 1400 * KIB, NULL));
    for (size_t i = 0; i < 4; i++)
        if (pageds[i].size)
            succeeds(use_paged(&pageds[i], 1, NULL, i == 1 ? PAGEWEAVE_WRITES : READS));
    for (size_t i = 0; i < 2 && pageds->buffer; i++)
        succeeds(use_rows(pageds, (pageweave_rows){offsets, 1, 512}, NULL,
                          i ? PAGEWEAVE_SIDE_BY_SIDE : 0));
}

static const scenario scenarios[] = {
    {"memory:40M,data:sparse", "", grow_stitch_borrow_wait_and_trim},
    {"memory:40M,data:sparse,alias:refused", "", grow_stitch_borrow_wait_and_trim},
    {"memory:40M,data:sparse,vmm:off", "", grow_stitch_borrow_wait_and_trim},
    {"memory:60M,data:sparse,devices:2", "headroom:0", refit_and_evict},
    {"memory:128M,data:sparse", "", take_slack},
    {"memory:12M,data:sparse", "overflow:32M,pinned_limit:40M", pin_and_overflow},
    {"memory:8M", "pinned_limit:2M", offload_and_restore},
    {"memory:8M,pinned:0", "", offload_and_restore},
    {"memory:4M", "pinned_limit:2M,headroom:0", spill},
    {"memory:4M", "headroom:0", spill_on_two_streams},
    {"memory:8M", "pinned_limit:2M", copy_without_a_manager},
    {"memory:4M", "offload:all,headroom:0", page},
    {"memory:12M", "offload:all,headroom:0", page_escaped},
    {"memory:6M", "offload:all,headroom:0", page_promised},
    {"memory:8M", "offload:all,headroom:0", page_rows},
    {"memory:4M", "offload:all,headroom:0", page_and_compact},
    {"memory:4M,pinned:0", "offload:all,headroom:0,host_limit:1500K,disk:.", page_to_disk},
};

static void check_and_free_everything(void) {
    for (size_t i = 0; i < KEPT; i++) {
        if (kept[i])
            check_stamp(kept[i], 4 * MIB, i, NULL);
        OK(pageweave_release(kept[i]));
    }
    DRIVER(cuCtxSynchronize());
    for (tensor *each = tensors + TENSORS; each-- > tensors;) {
        /* A driver that goes on failing can lose a chunk in flight. That has to be said. */
        if (each->buffer && acquire(each, NULL) != PAGEWEAVE_OK)
            CONTAINS(pageweave_last_error(), "did not finish");
        discard(each);
    }
    /* Resident ones first, since a fault may have wired them. */
    for (int away = 0; away < 2; away++) {
        for (paged *each = pageds; each < pageds + MOST_PAGED; each++) {
            if (!each->size || (!each->words && !away))
                continue;
            OK(use_paged(each, 1, NULL, 0));
            discard_paged(each);
        }
    }
    OK(pageweave_release(allocate(4 * MIB, NULL)));
    /* An event that could not be recorded is recorded by the first call. */
    OK(pageweave_host_empty_cache());
    OK(pageweave_empty_cache());
    OK(pageweave_host_empty_cache());
    ck_assert_int_eq(counter("held") + counter("mappings") + device_stats().views.current, 0);
    ck_assert_int_eq(host_stats().live_bytes.current + host_stats().pageable_bytes.current, 0);
    ck_assert_int_le(counter("pinned"), 3 * offload_stats().ring_bytes);
    ck_assert_str_eq(simgpu_hazard(), "");
}

static void run_plan(void *argument) {
    const plan *faults = argument;
    if (strstr(faults->scenario->options, "disk:"))
        enter_scratch_folder();
    start(faults->scenario->card, faults->scenario->options);
    said();
    other = new_stream();
    OK(pageweave_release(allocate(100, NULL)));
    OK(pageweave_empty_cache());

    if (faults->error == HOST_FAULT)
        fail_host(faults->nth, faults->lasting);
    else
        simgpu_fail(NULL, faults->nth, faults->lasting, faults->error);
    faults->scenario->run();
    simgpu_fail(NULL, 0, false, 0);
    fail_host(0, false);
    check_and_free_everything();
    leave_child(counter("faults") || host_fault_fired() ? 0 : NO_FAULT_FIRED);
}

static void sweep(void (*body)(void *), plan faults, unsigned at_least) {
    int status = 0;
    while (!status) {
        faults.nth++;
        status = in_child(body, &faults);
    }
    ck_assert_msg(WIFEXITED(status) && WEXITSTATUS(status) == NO_FAULT_FIRED,
                  "failing call %u broke something", faults.nth);
    ck_assert_uint_gt(faults.nth, at_least);
}

/* An illegal address that lasts is what a fault on the card looks like. */
static const plan ways[] = {
    {.error = CUDA_ERROR_UNKNOWN},
    {.error = CUDA_ERROR_OUT_OF_MEMORY},
    {.error = CUDA_ERROR_OUT_OF_MEMORY, .lasting = true},
    {.error = CUDA_ERROR_ILLEGAL_ADDRESS, .lasting = true},
    {.error = HOST_FAULT},
    {.error = HOST_FAULT, .lasting = true},
};

TEST_LOOP(every_call_fails_in_turn, COUNT(ways) * COUNT(scenarios)) {
    plan faults = ways[_i % COUNT(ways)];
    faults.scenario = &scenarios[_i / COUNT(ways)];
    sweep(run_plan, faults, faults.error == HOST_FAULT ? 5 : 40);
}
END_TEST

static void run_start(void *argument) {
    const plan *faults = argument;
    simgpu_configure("memory:16M,context:0,data:sparse");
    said();
    if (faults->error == HOST_FAULT)
        fail_host(faults->nth, faults->lasting);
    else
        simgpu_fail(NULL, faults->nth, faults->lasting, faults->error);
    void *block = NULL;
    succeeds(pageweave_allocate(&block, 100, 0, NULL, 0));
    simgpu_fail(NULL, 0, false, 0);
    fail_host(0, false);
    stamp(allocate(8 * MIB, NULL), 8 * MIB, 0, NULL);
    leave_child(counter("faults") || host_fault_fired() ? 0 : NO_FAULT_FIRED);
}

TEST_LOOP(every_call_of_the_start_fails_in_turn, COUNT(ways)) { sweep(run_start, ways[_i], 5); }
END_TEST

static const char *const mapping_calls[] = {"cuMemCreate", "cuMemMap", "cuMemSetAccess",
                                            "cuMemAddressReserve"};
static const CUresult mapping_errors[] = {CUDA_ERROR_NOT_READY, CUDA_ERROR_OUT_OF_MEMORY};

/* The large block needs a mapping, new pages, and the memory of the free ones. The last pair is
 * left out: running out of addresses has a cure of its own. */
TEST_LOOP(mapping_that_starts_to_fail_gives_way_to_plain_allocations,
          2 * COUNT(mapping_calls) - 1) {
    start("memory:256M,data:sparse", "");
    said();
    fragment(40 * MIB);
    simgpu_fail(mapping_calls[_i / 2], 1, true, mapping_errors[_i % 2]);
    for (size_t size = 200; size > 0; size -= 40) {
        void *block = try_block(size * MIB, size, NULL);
        ck_assert_ptr_nonnull(block);
        OK(pageweave_release(block));
    }
    ck_assert_ptr_null(pageweave_malloc(250 * MIB, 0, NULL));
    CONTAINS(pageweave_last_error(), "CUDA out of memory");
    CONTAINS(said(), mapping_calls[_i / 2]);
    CONTAINS(said(), "going on with plain allocations");
    ck_assert_ptr_eq(strchr(said(), '\n'), strrchr(said(), '\n'));
    check_and_free_everything();
}
END_TEST

TEST(one_failure_does_not_end_stitching) {
    start("memory:64M", "");
    said();
    OK(pageweave_release(allocate(100, NULL)));
    OK(pageweave_empty_cache());
    simgpu_fail("cuMemSetAccess", 1, false, CUDA_ERROR_NOT_READY);
    stamp(allocate(8 * MIB, NULL), 8 * MIB, 0, NULL);
    ck_assert(device_stats().stitching);
    ck_assert_str_eq(said(), "");
}
END_TEST

TEST(pages_that_cannot_be_unmapped_stay_in_use) {
    start("memory:64M", "headroom:0");
    said();
    OK(pageweave_release(allocate(64 * MIB, NULL)));
    simgpu_fail("cuMemUnmap", 3, true, CUDA_ERROR_NOT_READY);
    OK(pageweave_empty_cache());
    CONTAINS(said(), "would not take back some pages (cuMemUnmap failed");
    stamp(allocate(64 * MIB, NULL), 64 * MIB, 0, NULL);
}
END_TEST

TEST(vmm_off_maps_nothing_and_says_nothing) {
    start("memory:64M", "vmm:off");
    said();
    fragment(4 * MIB);
    check_and_free_everything();
    ck_assert_int_eq(counter("cuMemAddressReserve") + counter("cuMemCreate"), 0);
    ck_assert_str_eq(said(), "");
}
END_TEST

/* Room for the heap and a mapping or two; for the heap alone; and for neither. */
static const char *const address_spaces[] = {"addresses:800M", "addresses:512M", "addresses:250M"};

TEST_LOOP(maxwell_may_run_out_of_addresses, COUNT(address_spaces)) {
    start("memory:256M,data:sparse", "headroom:0");
    simgpu_configure(address_spaces[_i]);
    said();
    fragment(40 * MIB);
    for (size_t size = 50; size < 160; size += 7) {
        void *block = allocate(size * MIB, NULL);
        stamp(block, size * MIB, size, NULL);
        OK(pageweave_release(block));
    }
    check_and_free_everything();
}
END_TEST

TEST(another_process_may_take_memory_in_mid_run) {
    start("memory:256M,data:sparse", "");
    fragment(20 * MIB);
    simgpu_configure("others:150M");
    OK(pageweave_release(allocate(80 * MIB, NULL)));
    ck_assert_ptr_null(pageweave_malloc(120 * MIB, 0, NULL));
    CONTAINS(pageweave_last_error(), "other-job (pid 4242424, 150.00 MiB)");
    simgpu_configure("others:0");
    OK(pageweave_release(allocate(120 * MIB, NULL)));
    check_and_free_everything();
}
END_TEST
