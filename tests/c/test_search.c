/* pageweave_find_block. */
#include "tests/c/support.h"

static void expect_block(const char *address, const void *expected) {
    void *block = &block;
    ck_assert(pageweave_find_block(address, &block));
    ck_assert_ptr_eq(block, expected);
}

static void expect_elsewhere(const void *address) {
    void *block = &block;
    ck_assert(!pageweave_find_block(address, &block));
    ck_assert_ptr_null(block);
}

TEST_LOOP(a_block_is_found_from_any_of_its_bytes_until_it_is_freed, 4) {
    start(_i % 2 ? "vmm:off" : "", "");
    size_t size = _i / 2 ? 8 * MIB : 4 * KIB;
    char *blocks[] = {allocate(size, NULL), allocate(size, NULL), allocate(size, NULL)};
    for (int i = 0; i < COUNT(blocks); i++) {
        expect_block(blocks[i], blocks[i]);
        expect_block(blocks[i] + 1, blocks[i]);
        expect_block(blocks[i] + size - 1, blocks[i]);
    }
    OK(pageweave_release(blocks[1]));
    expect_block(blocks[1], NULL);
    expect_block(blocks[1] + size - 1, NULL);
    expect_block(blocks[2], blocks[2]);
    expect_elsewhere(&size);
}
END_TEST

TEST(a_stitched_block_is_found_at_its_own_address) {
    start("memory:256M", "headroom:0");
    void *kept[8];
    make_checkerboard(kept);
    char *stitched = allocate(64 * MIB, NULL);
    ck_assert_int_eq(device_stats().stitched_blocks, 1);
    expect_block(stitched + 63 * MIB, stitched);
    expect_elsewhere(NULL);
    OK(pageweave_release(stitched));
    expect_block(stitched, NULL);
}
END_TEST

TEST(a_block_on_its_own_pages_is_found_outside_the_heap) {
    start("", "");
    void *own = NULL;
    OK(pageweave_allocate(&own, 3 * MIB, 0, NULL, PAGEWEAVE_OWN_PAGES));
    expect_block((char *)own + 2 * MIB, own);
    OK(pageweave_release(own));
    /* Its addresses are given up with it. */
    expect_elsewhere(own);
}
END_TEST

TEST(each_device_is_searched_and_other_memory_is_elsewhere) {
    start("devices:2", "");
    expect_elsewhere(NULL);
    allocate(MIB, NULL);
    use_device(1);
    char *second = allocate(MIB, NULL);
    expect_block(second + KIB, second);
    CUdeviceptr plain = 0;
    DRIVER(cuMemAlloc(&plain, MIB));
    expect_elsewhere((void *)plain);
    expect_elsewhere(allocate_host(MIB));
}
END_TEST

static void search_in_child(void *inherited) {
    void *block = NULL;
    leave_child(pageweave_find_block(inherited, &block));
}

TEST(a_forked_child_has_no_blocks) {
    start("", "");
    ck_assert_int_eq(in_child(search_in_child, allocate(MIB, NULL)), 0);
}
END_TEST
