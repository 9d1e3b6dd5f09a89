/* Fails each reservation, write and read of a paged job's disk in turn. */
#include <sys/wait.h>

#include "tests/c/disk_faults.h"
#include "tests/c/paged.h"
#include "tests/c/storage.h"

enum { NO_FAULT_FIRED = 77 };

typedef struct {
    disk_fault kind;
    unsigned nth;
    bool lasting, has_ring;
} disk_plan;

static void expect_disk_error(pageweave_status status, disk_fault kind) {
    OK(pageweave_validate());
    if (status == PAGEWEAVE_OK)
        return;
    bool is_full = kind == DISK_FULL_AT_RESERVATION;
    if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY && !is_full)
        status = recall_allocation_failure();
    ck_assert_int_eq(status, is_full ? PAGEWEAVE_OUT_OF_DEVICE_MEMORY : PAGEWEAVE_DISK_ERROR);
    CONTAINS(is_full ? said() : pageweave_last_error(), disk_fault_words(kind));
}

/* A kernel that is given wrong data ends the test. Once the disk works again, nothing is lost. */
static void run_disk_plan(void *argument) {
    static const size_t offsets[] = {KIB};
    const disk_plan *faults = argument;
    enter_scratch_folder();
    start_paging(faults->has_ring ? "memory:6M" : "memory:6M,pinned:0", "host_limit:3M,disk:.");
    fail_disk(faults->kind, faults->nth, faults->lasting);
    for (size_t i = 0; i < 18; i++) {
        paged *each = &pageds[i % 6];
        unsigned flags = i % 4 ? READS : PAGEWEAVE_WRITES;
        expect_disk_error(!each->size ? make_paged(each, 1100 * KIB, NULL)
                          : i < 15    ? use_paged(each, 1, NULL, flags)
                                      : use_rows(each, (pageweave_rows){offsets, 1, 512}, NULL,
                                              i % 2 ? PAGEWEAVE_SIDE_BY_SIDE : 0),
                          faults->kind);
    }
    bool has_fired = disk_fault_fired();
    fail_disk(faults->kind, 0, false);
    for (paged *each = pageds; each < pageds + 6; each++) {
        /* A write that failed unseen is reported by the eviction that waits for it. */
        for (int attempts = 0; each->size && use_paged(each, 1, NULL, READS) != PAGEWEAVE_OK;)
            ck_assert_int_lt(++attempts, 4);
        discard_paged(each);
    }
    ck_assert_int_eq(offload_stats().disk_bytes.current + offload_stats().stored_bytes.current, 0);
    ck_assert_str_eq(simgpu_hazard(), "");
    leave_child(has_fired ? 0 : NO_FAULT_FIRED);
}

TEST_LOOP(every_use_of_the_disk_fails_in_turn, 2 * DISK_FAULT_KINDS) {
    disk_plan faults = {.kind = (disk_fault)(_i / 2), .lasting = _i % 2};
    int status = 0;
    for (faults.nth = 1; !status; faults.nth++)
        status = in_child(run_disk_plan, &faults);
    ck_assert_msg(WIFEXITED(status) && WEXITSTATUS(status) == NO_FAULT_FIRED,
                  "failing call %u broke something", faults.nth - 1);
    ck_assert_uint_gt(faults.nth, faults.kind == DISK_FULL_AT_RESERVATION ? 2 : 10);
    /* So small a ring makes many calls for one transfer, which are much the same. */
    faults.has_ring = true;
    for (faults.nth = 1, status = 0; !status; faults.nth += 13)
        status = in_child(run_disk_plan, &faults);
    ck_assert(WIFEXITED(status) && WEXITSTATUS(status) == NO_FAULT_FIRED);
}
END_TEST
