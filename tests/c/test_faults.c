/* Fails each driver call of a scenario in turn, once and from then on. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/c/support.h"

enum { KEPT = 4, NO_FAULT_FIRED = 77 };

typedef struct {
    const char *card;
    unsigned nth;
    bool lasting;
    int error;
} plan;

static bool succeeds(pageweave_status status) {
    if (status != PAGEWEAVE_OK)
        ck_assert_msg(pageweave_last_error()[0], "a failure has no message");
    OK(pageweave_validate());
    return status == PAGEWEAVE_OK;
}

static void *try_block(size_t size, uint64_t mark, CUstream stream) {
    void *block = NULL;
    if (succeeds(pageweave_allocate(&block, size, 0, stream, 0)))
        stamp(block, size, mark, stream);
    return block;
}

/* Grows, stitches, borrows, waits, trims and pins. Leaves live blocks in `kept`. */
static void scenario(void *kept[KEPT], CUstream other) {
    void *freed[KEPT], *host = NULL;
    for (size_t i = 0; i < KEPT; i++) {
        freed[i] = try_block(4 * MIB, 0, NULL);
        kept[i] = try_block(4 * MIB, i, NULL);
    }
    for (size_t i = 0; i < KEPT; i++)
        OK(pageweave_release(freed[i]));
    OK(pageweave_release(try_block(20 * MIB, 0, NULL)));
    OK(pageweave_release(try_block(100, 0, NULL)));

    void *lent = try_block(22 * MIB, 0, other);
    succeeds(pageweave_record_stream(lent, 0, NULL));
    OK(pageweave_release(lent));
    OK(pageweave_release(try_block(24 * MIB, 0, NULL)));
    succeeds(pageweave_empty_cache());

    if (succeeds(pageweave_host_allocate(&host, 4 * MIB))) {
        memset(host, 1, 4 * MIB);
        succeeds(pageweave_host_record_stream(host, 0, other));
        OK(pageweave_host_release(host));
    }
    succeeds(pageweave_host_empty_cache());
}

static void run_plan(void *argument) {
    const plan *faults = argument;
    void *kept[KEPT];
    start(faults->card, "");
    said();
    CUstream other = new_stream();
    OK(pageweave_release(allocate(100, NULL)));
    OK(pageweave_empty_cache());

    simgpu_fail(NULL, faults->nth, faults->lasting, faults->error);
    scenario(kept, other);
    simgpu_fail(NULL, 0, false, 0);

    for (size_t i = 0; i < KEPT; i++) {
        if (kept[i])
            check_stamp(kept[i], 4 * MIB, i, NULL);
        OK(pageweave_release(kept[i]));
    }
    OK(pageweave_release(allocate(40 * MIB, NULL)));
    /* An event that could not be recorded is recorded by the first call. */
    OK(pageweave_host_empty_cache());
    OK(pageweave_empty_cache());
    OK(pageweave_host_empty_cache());
    ck_assert_int_eq(counter("held") + counter("mappings") + counter("pinned"), 0);
    ck_assert_int_eq(device_stats().views.current, 0);
    ck_assert_str_eq(simgpu_hazard(), "");
    _exit(counter("faults") ? 0 : NO_FAULT_FIRED);
}

static const char *const cards[] = {"memory:40M,data:sparse",
                                    "memory:40M,data:sparse,alias:refused",
                                    "memory:40M,data:sparse,vmm:off"};

TEST_LOOP(every_driver_call_fails_in_turn, 4 * COUNT(cards)) {
    plan faults = {cards[_i / 4], 0, _i & 1,
                   _i & 2 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN};
    int status = 0;
    while (!status) {
        faults.nth++;
        status = in_child(run_plan, &faults);
    }
    ck_assert_msg(WIFEXITED(status) && WEXITSTATUS(status) == NO_FAULT_FIRED,
                  "failing call %u broke something", faults.nth);
    ck_assert_uint_gt(faults.nth, 50);
}
END_TEST
