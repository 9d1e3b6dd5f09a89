/* Exporting blocks and importing them. A process may import its own, by the same path. */
#include <fcntl.h>
#include <sys/resource.h>

#include "allocator/base/driver.h"
#include "allocator/ticket.h"
#include "tests/c/support.h"

static pageweave_export_info export(const void *block) {
    pageweave_export_info info;
    OK(pageweave_export(block, &info, sizeof info));
    return info;
}

static void *import(const void *block) {
    pageweave_export_info info = export(block);
    void *mapped = NULL;
    OK(pageweave_import(&mapped, &info.ticket, 0));
    return mapped;
}

static const char *refusal_of(pageweave_ticket ticket) {
    void *mapped = NULL;
    int64_t addresses = counter("addresses");
    ck_assert_int_ne(pageweave_import(&mapped, &ticket, 0), PAGEWEAVE_OK);
    ck_assert_int_eq(counter("addresses"), addresses);
    return pageweave_last_error();
}

/* In a slab, across a page's edge, and stitched. */
static const size_t sizes[] = {4 * KIB, 3 * MIB, 20 * MIB};

TEST_LOOP(an_import_sees_the_block_where_it_lies, COUNT(sizes)) {
    start("memory:40M", "headroom:0");
    void *freed = allocate(12 * MIB, NULL);
    allocate(100, NULL);
    allocate(3 * MIB, NULL);
    if (_i == 2)
        OK(pageweave_release(freed));
    void *block = allocate(sizes[_i], NULL);
    ck_assert_int_eq(device_stats().stitched_blocks, _i == 2);
    int64_t held = counter("held");
    stamp(block, sizes[_i], 1, NULL);
    void *mapped = import(block);
    check_stamp(mapped, sizes[_i], 1, NULL);
    DRIVER(cuCtxSynchronize());
    stamp(mapped, sizes[_i], 2, new_stream());
    OK(pageweave_close_import(mapped));
    check_stamp(block, sizes[_i], 2, NULL);
    ck_assert_int_eq(counter("held"), held);
    ck_assert_int_eq(pageweave_close_import(mapped), PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST

TEST(a_peer_reaches_an_import_and_is_waited_for) {
    start("devices:2", "");
    void *mapped = import(allocate(MIB, NULL));
    OK(pageweave_enable_peer(0, 1));
    use_device(1);
    stamp(mapped, MIB, 1, NULL);
    OK(pageweave_close_import(mapped));
}
END_TEST

TEST(a_ticket_opens_only_its_own_block_while_that_lives) {
    start("", "");
    void *block = allocate(8 * MIB, NULL);
    pageweave_ticket ticket = export(block).ticket, changed = ticket;
    changed.bytes[offsetof(pw_ticket, pages)]++;
    CONTAINS(refusal_of(changed), "cannot map memory that was shared");
    changed.bytes[offsetof(pw_ticket, server)]++;
    CONTAINS(refusal_of(changed), "does not answer");
    CONTAINS(refusal_of((pageweave_ticket){{0}}), "not a ticket");

    OK(pageweave_release(block));
    ck_assert_ptr_eq(allocate(8 * MIB, NULL), block);
    export(block);
    CONTAINS(refusal_of(ticket), "has freed it");
}
END_TEST

TEST(descriptors_are_few_and_close_with_their_block) {
    start("data:sparse", "page_size:2M");
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128});
    void *block = allocate(400 * MIB, NULL);
    int descriptors[200];
    ck_assert_uint_eq(export(block).pages, COUNT(descriptors));
    OK(pageweave_export_descriptors(block, descriptors, COUNT(descriptors)));
    ck_assert_int_eq(fcntl(descriptors[0], F_GETFD), FD_CLOEXEC);
    ck_assert_int_eq(descriptors[32], -1);
    OK(pageweave_close_import(import(block)));
    OK(pageweave_release(block));
    ck_assert_int_eq(fcntl(descriptors[0], F_GETFD), -1);
}
END_TEST

TEST(a_plain_allocation_is_left_to_the_drivers_own_handles) {
    start("", "vmm:off");
    char *first = allocate(MIB, NULL), *second = allocate(MIB, NULL);
    ck_assert_uint_eq(export(second).pages, 0);
    ck_assert_ptr_eq(second - export(second).offset, first);
}
END_TEST

TEST(a_driver_that_exports_nothing_still_stitches_and_names_the_cure) {
    start("exports:off", "");
    pageweave_export_info info;
    ck_assert_int_ne(pageweave_export(allocate(MIB, NULL), &info, sizeof info), PAGEWEAVE_OK);
    CONTAINS(pageweave_last_error(), "vmm:off");
    ck_assert(device_stats().stitching);
}
END_TEST

TEST(a_failed_import_leaves_nothing_mapped) {
    start("", "");
    pageweave_ticket ticket = export(allocate(12 * MIB, NULL)).ticket;
    const char *calls[] = {"cuMemExportToShareableHandle", "cuMemImportFromShareableHandle",
                           "cuMemMap"};
    for (int i = 0; i < COUNT(calls); i++) {
        simgpu_fail(calls[i], 2, false, CUDA_ERROR_UNKNOWN);
        CONTAINS(refusal_of(ticket), calls[i]);
    }
}
END_TEST

TEST(a_ticket_that_makes_no_sense_is_refused) {
    start("devices:2", "");
    void *block = allocate(MIB, NULL), *unshared = allocate(MIB, NULL);
    pageweave_ticket ticket = export(block).ticket;
    const struct {
        size_t field;
        uint64_t value;
        const char *refusal;
    } changes[] = {
        {offsetof(pw_ticket, page_size), 0, "not a ticket"},
        {offsetof(pw_ticket, pages), UINT64_MAX, "not a ticket"},
        {offsetof(pw_ticket, device), 1, "has freed it"},
        {offsetof(pw_ticket, address), 512, "has freed it"},
        {offsetof(pw_ticket, address), (uintptr_t)unshared, "has freed it"},
    };
    for (int i = 0; i < COUNT(changes); i++) {
        pageweave_ticket changed = ticket;
        memcpy(changed.bytes + changes[i].field, &changes[i].value, sizeof changes[i].value);
        CONTAINS(refusal_of(changed), changes[i].refusal);
    }
    ck_assert_int_eq(pageweave_import(&block, &ticket, 2), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "there is no GPU 2");
}
END_TEST

TEST(blocks_in_one_page_share_its_descriptor_until_the_last_is_freed) {
    start("", "");
    void *first = allocate(100, NULL), *second = allocate(100, NULL);
    int descriptors[2], again = 0;
    OK(pageweave_export_descriptors(first, &again, 1));
    ck_assert_int_eq(again, -1);
    export(first);
    export(second);
    OK(pageweave_export_descriptors(first, descriptors, 2));
    OK(pageweave_export_descriptors(second, &again, 1));
    ck_assert_int_eq(again, descriptors[0]);
    ck_assert_int_eq(descriptors[1], -1);
    OK(pageweave_release(first));
    ck_assert_int_eq(fcntl(again, F_GETFD), FD_CLOEXEC);
    OK(pageweave_release(second));
    ck_assert_int_eq(fcntl(again, F_GETFD), -1);
    ck_assert_int_eq(pageweave_export_descriptors(first, &again, 1), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_export(first, &(pageweave_export_info){0}, 8),
                     PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST

TEST(an_offset_is_counted_in_the_blocks_own_plain_allocation) {
    start("", "vmm:off,page_size:2M");
    allocate(MIB, NULL);
    void *block = allocate(MIB, NULL);
    allocate(8 * MIB, NULL);
    ck_assert_uint_eq(export(block).offset, MIB);
}
END_TEST

static void *closed_meanwhile;

static CUresult synchronize_while_an_import_is_closed(void) {
    pw_driver.context_synchronize = cuCtxSynchronize;
    OK(pageweave_close_import(closed_meanwhile));
    return cuCtxSynchronize();
}

TEST(of_two_closes_at_once_only_one_succeeds) {
    start("", "");
    closed_meanwhile = import(allocate(MIB, NULL));
    pw_driver.context_synchronize = synchronize_while_an_import_is_closed;
    ck_assert_int_eq(pageweave_close_import(closed_meanwhile), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "was closed");
}
END_TEST

static void share_in_the_child(void *blocks) {
    void *block = ((void **)blocks)[0], *mapped = ((void **)blocks)[1];
    bool refused = pageweave_export(block, &(pageweave_export_info){0}, 8) &&
                   pageweave_export_descriptors(block, &(int){0}, 1) &&
                   pageweave_get_memory_fraction(0, &(double){0}) &&
                   strstr(pageweave_last_error(), "spawn");
    leave_child(!refused || pageweave_close_import(mapped));
}

TEST(a_forked_child_shares_nothing_and_spoils_nothing) {
    start("", "");
    void *blocks[2] = {allocate(MIB, NULL)};
    blocks[1] = import(blocks[0]);
    ck_assert_int_eq(in_child(share_in_the_child, blocks), 0);
    OK(pageweave_close_import(blocks[1]));
    OK(pageweave_close_import(import(blocks[0])));
}
END_TEST
