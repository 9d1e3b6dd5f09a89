/* Every other test ends with the validator, so it must be able to fail. */
#include "allocator/device.h"
#include "tests/c/support.h"

static pw_block *record_of(const pw_device *device, const void *block) {
    return pw_table_find(&device->live, (uintptr_t)block);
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
        &stream->slab_holes.bytes,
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
