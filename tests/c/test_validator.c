/* Every other test ends with the validator, so it must be able to fail. */
#include "allocator/device.h"
#include "allocator/live.h"
#include "tests/c/paged.h"

static pw_block *record_of(const pw_device *device, const void *block) {
    return pw_live_find(&device->live, (uintptr_t)block);
}

static void expect_broken(void *field, int row) {
    unsigned char *low_byte = field;
    *low_byte ^= 1;
    ck_assert_msg(pageweave_validate() != PAGEWEAVE_OK, "damage to field %d went unseen", row);
    CONTAINS(pageweave_last_error(), "broken invariant");
    *low_byte ^= 1;
    OK(pageweave_validate());
}

TEST(the_validator_sees_one_wrong_bit) {
    void *blocks[6];
    start("memory:48M,data:sparse", "headroom:0,page_size:2M");
    void *small_block = allocate(100, NULL);
    for (int i = 0; i < COUNT(blocks); i++)
        blocks[i] = allocate(6 * MIB, NULL);
    for (int i = 0; i < COUNT(blocks); i += 2)
        OK(pageweave_release(blocks[i]));
    void *stitched_block = allocate(12 * MIB, NULL);

    pw_device *device = pw_device_peek(0);
    pw_block *small = record_of(device, small_block);
    pw_block *plain = record_of(device, blocks[1]), *stitched = record_of(device, stitched_block);
    pw_block *slab = small->pieces->span;
    pw_mapping *mapping = stitched->mapping;
    pw_stream *stream = plain->stream;
    pageweave_device_stats *stats = &device->stats;
    ck_assert_ptr_nonnull(mapping);

    void *const fields[] = {
        &plain->address,
        &plain->size,
        &plain->pieces->start,
        &plain->pieces->size,
        &plain->pieces->before,
        &small->size,
        &small->stream,
        &small->pieces->start,
        &small->pieces->after->size,
        &slab->address,
        &slab->size,
        &stitched->pieces->size,
        &mapping->address,
        &mapping->busy,
        &device->oldest_mapping,
        &device->mapping_pages,
        &device->pages[0].mapped,
        &device->pages[0].created,
        &device->pages[0].marked,
        &device->pages[device->page_count - 1].created,
        &device->gaps.bytes,
        &device->common.bytes,
        &stream->holes.bytes,
        &stream->slab_holes[PW_COMMON_SLAB].bytes,
        &stats->blocks[PAGEWEAVE_ALL].current,
        &stats->active_blocks[PAGEWEAVE_ALL].current,
        &stats->allocated_bytes[PAGEWEAVE_ALL].current,
        &stats->active_bytes[PAGEWEAVE_ALL].current,
        &stats->held_bytes[PAGEWEAVE_ALL].current,
        &stats->held_bytes[PAGEWEAVE_SMALL].current,
        &stats->handles.current,
        &stats->views.current,
    };
    for (int i = 0; i < COUNT(fields); i++)
        expect_broken(fields[i], i);
}
END_TEST

#define EXPECT_CLAIM(field, wrong, claim)                                                          \
    do {                                                                                           \
        __typeof__(field) right = (field);                                                         \
        (field) = (wrong);                                                                         \
        ck_assert_int_ne(pageweave_validate(), PAGEWEAVE_OK);                                      \
        CONTAINS(pageweave_last_error(), claim);                                                   \
        (field) = right;                                                                           \
        OK(pageweave_validate());                                                                  \
    } while (0)

static pw_block *new_record(size_t size) {
    void *block = allocate(size, NULL);
    return record_of(pw_device_peek(0), block);
}

static void release(const pw_block *block) { OK(pageweave_release((void *)block->address)); }

TEST(the_validator_names_what_is_wrong_with_a_block_or_a_mapping) {
    start("memory:48M", "headroom:0");
    pw_block *small = new_record(100), *first = new_record(6 * MIB), *plain = new_record(6 * MIB);
    pw_block *second = new_record(6 * MIB), *waiting = new_record(6 * MIB);
    release(first);
    release(second);
    pw_block *stitched = new_record(12 * MIB);
    OK(pageweave_record_stream((void *)waiting->address, 0, new_stream()));
    release(waiting);
    pw_device *device = pw_device_peek(0);
    pw_mapping *mapping = stitched->mapping;

    EXPECT_CLAIM(plain->pieces->holes, &device->common, "!piece->holes && !piece->span");
    EXPECT_CLAIM(stitched->pieces->next_piece->span, small, "!piece->holes && !piece->span");
    EXPECT_CLAIM(plain->pieces->start, plain->address - 512, "block->address + block->size - 1");
    EXPECT_CLAIM(small->pieces->holes, &device->common, "in count_block: !piece->holes");
    EXPECT_CLAIM(waiting->size, MIB, "bytes == block->size");
    pw_mapped_run *run = mapping->runs;
    EXPECT_CLAIM(mapping->address, stitched->address + 512, "offset < end");
    EXPECT_CLAIM(mapping->address_pages, 1, "end <= mapping->address_pages");
    EXPECT_CLAIM(mapping->pages[run->position], 0, "has_piece_at(block, pw_page_address(");
    EXPECT_CLAIM(device->pages[run->first].mapped, false, "in check_mapping: page == PW_NO_PAGE");
    EXPECT_CLAIM(run->first, 0, "== run->first + i");
    EXPECT_CLAIM(mapping->mapped_pages, 1, "mapped == mapping->mapped_pages");
    EXPECT_CLAIM(mapping->broken, true, "in_runs ==");
    release(stitched);
    EXPECT_CLAIM(mapping->busy, true, "busy == 0");
}
END_TEST

TEST(the_validator_names_what_is_wrong_with_the_ranges) {
    start("memory:48M", "");
    const pw_block *slab = new_record(100)->pieces->span;
    pw_device *device = pw_device_peek(0);
    EXPECT_CLAIM(device->streams, NULL, "sum.small + in_slab_holes == sum.slab_bytes");

    release(new_record(4 * MIB));
    pw_range *hole = slab->pieces->after, *gap = hole->after;
    EXPECT_CLAIM(device->streams, NULL, "taken + in_holes == backed");
    EXPECT_CLAIM(device->heap->before, gap, "!first->before");
    EXPECT_CLAIM(hole->size, 0, "range->size > 0");
    EXPECT_CLAIM(hole->start, hole->start + 512, "range->start == first->start + tiled");
    EXPECT_CLAIM(hole->span, device, "range->span == first->span");
    EXPECT_CLAIM(hole->holes, &device->common, "first_from(");
    EXPECT_CLAIM(hole->holes, NULL, "taken == sum.heap_bytes");
    EXPECT_CLAIM(gap->holes, hole->holes, "range->after->holes != range->holes");
    EXPECT_CLAIM(device->common, device->gaps, "hole->holes == holes");
}
END_TEST

TEST_LOOP(the_validator_sees_a_gap_that_starts_or_ends_inside_a_page, 2) {
    start("memory:48M", "");
    pw_block *first = new_record(2 * MIB);
    if (_i) {
        new_record(2 * MIB);
        release(first);
        OK(pageweave_empty_cache());
    }
    pw_device *device = pw_device_peek(0), coarser = *device;
    coarser.page_size *= 2;
    coarser.page_count /= 2;
    EXPECT_CLAIM(*device, coarser, "in count_pages: !gap ||");
}
END_TEST

TEST(the_validator_names_what_is_wrong_with_the_homes) {
    start_paging("memory:48M", "");
    for (size_t i = 0; i < 2; i++) {
        OK(make_paged(&pageds[i], 4 * MIB, NULL));
        OK(pageweave_address_reserve(&pageds[i].promised, 4 * MIB, 0, &(int){0}));
        OK(escape_paged(&pageds[i], PAGEWEAVE_ESCAPES));
        if (!i)
            squeeze();
    }
    pw_device *device = pw_device_peek(0);
    pw_home *on_gpu = record_of(device, pageds[1].words)->home;
    EXPECT_CLAIM(device->stats.host_page_bytes.current, 0, "on_host ==");
    EXPECT_CLAIM(device->homes.movable_bytes, 0, "movable ==");
    EXPECT_CLAIM(on_gpu->is_migrating, true, "movable ==");
    EXPECT_CLAIM(device->homes.fresh.bytes, 1, "broken invariant");
    EXPECT_CLAIM(device->homes.spare.bytes, 1, "broken invariant");
}
END_TEST

TEST(the_validator_names_what_is_wrong_with_a_segment) {
    start("", "vmm:off");
    new_record(MIB);
    pw_device *device = pw_device_peek(0);
    EXPECT_CLAIM(device->ability, PW_MAPPING, "device->ability == PW_SEGMENTS");
    EXPECT_CLAIM(device->segments->size, MIB, "tiled == size");
}
END_TEST
