/* Reports that cover the GPUs, the host pool and offload together. */
#include <inttypes.h>

#include "allocator/base/writer.h"
#include "allocator/device.h"
#include "allocator/validate.h"
#include "offload/host/disk.h"
#include "offload/residency/buffer.h"

void pageweave_get_host_stats(pageweave_host_stats *stats, size_t size) {
    pageweave_host_stats copy = pw_forked ? (pageweave_host_stats){0} : pw_host_stats();
    pw_copy_stats(stats, size, &copy, sizeof copy);
}

void pageweave_reset_host_stats(unsigned what) {
    if (!pw_forked)
        pw_host_reset_stats(what);
}

void pageweave_get_offload_stats(pageweave_offload_stats *stats, size_t size) {
    pageweave_offload_stats copy = {0};
    if (!pw_forked) {
        copy = pw_store_stats();
        pw_host_copy_stats(&copy);
        pw_disk_stats(&copy);
        copy.late_fetches = pw_late_fetches();
        copy.dropped_bytes = pw_dropped_bytes();
    }
    pw_copy_stats(stats, size, &copy, sizeof copy);
}

static void put_number(pw_writer *out, const char *name, int64_t value) {
    pw_write(out, "\"%s\":%" PRId64 ",", name, value);
}

static void put_counter(pw_writer *out, const char *name, pageweave_counter counter) {
    pw_write(out, "\"%s\":%" PRId64 ",\"peak_%s\":%" PRId64 ",", name, counter.current, name,
             counter.peak);
}

static void put_device(pw_writer *out, int ordinal) {
    pageweave_device_stats stats;
    pageweave_get_device_stats(ordinal, &stats, sizeof stats);
    pw_write(out, "\"%d\":{", ordinal);
    put_counter(out, "blocks", stats.blocks[PAGEWEAVE_ALL]);
    put_counter(out, "requested_bytes", stats.requested_bytes[PAGEWEAVE_ALL]);
    put_counter(out, "allocated_bytes", stats.allocated_bytes[PAGEWEAVE_ALL]);
    put_counter(out, "active_bytes", stats.active_bytes[PAGEWEAVE_ALL]);
    put_counter(out, "held_bytes", stats.held_bytes[PAGEWEAVE_ALL]);
    put_counter(out, "views", stats.views);
    put_counter(out, "overflow_blocks", stats.overflow_blocks);
    put_counter(out, "overflow_bytes", stats.overflow_bytes);
    put_counter(out, "host_page_bytes", stats.host_page_bytes);
    put_number(out, "total_blocks", stats.last_serial);
    put_number(out, "stitched_blocks", stats.stitched_blocks);
    put_number(out, "map_calls", stats.map_calls);
    put_number(out, "unmap_calls", stats.unmap_calls);
    put_number(out, "synchronizations", stats.synchronizations);
    put_number(out, "failures", stats.failures);
    put_number(out, "page_size", stats.page_size);
    pw_write(out, "\"stitching\":%s}", stats.stitching ? "true" : "false");
}

static void put_offload(pw_writer *out) {
    pageweave_offload_stats stats;
    pageweave_get_offload_stats(&stats, sizeof stats);
    pw_write(out, "\"offload\":{");
    put_number(out, "bytes_to_host", stats.bytes_to_host);
    put_number(out, "bytes_to_device", stats.bytes_to_device);
    put_number(out, "staged_bytes", stats.staged_bytes);
    put_counter(out, "stored_bytes", stats.stored_bytes);
    put_counter(out, "pinned_bytes", stats.pinned_bytes);
    put_counter(out, "pageable_bytes", stats.pageable_bytes);
    put_number(out, "ring_bytes", stats.ring_bytes);
    put_number(out, "host_limit", stats.host_limit);
    put_number(out, "late_fetches", stats.late_fetches);
    put_number(out, "refused_sends", stats.refused_sends);
    put_number(out, "dropped_bytes", stats.dropped_bytes);
    put_counter(out, "disk_bytes", stats.disk_bytes);
    put_number(out, "disk_limit", stats.disk_limit);
    put_number(out, "bytes_to_disk", stats.bytes_to_disk);
    put_number(out, "bytes_from_disk", stats.bytes_from_disk);
    /* Not %f, whose decimal point follows the locale. */
    pw_write(out, "\"stalled_seconds\":%" PRId64 "e-9}", stats.stalled_nanoseconds);
}

size_t pageweave_stats_json(char *buffer, size_t capacity) {
    pw_writer out = {.capacity = capacity};
    out.buffer = buffer;
    pw_write(&out, "{\"devices\":{");
    for (int ordinal = 0, count = 0; pw_device_next(&ordinal); count++) {
        pw_write(&out, "%s", count ? "," : "");
        put_device(&out, ordinal - 1);
    }
    pageweave_host_stats host;
    pageweave_get_host_stats(&host, sizeof host);
    pw_write(&out, "},\"host\":{");
    put_counter(&out, "blocks", host.blocks);
    put_counter(&out, "live_bytes", host.live_bytes);
    put_counter(&out, "pinned_bytes", host.pinned_bytes);
    put_counter(&out, "pageable_bytes", host.pageable_bytes);
    put_number(&out, "pin_calls", host.pinned_chunks.added);
    put_number(&out, "refused_pins", host.refused_pins);
    put_number(&out, "pageable_blocks", host.pageable_blocks);
    put_number(&out, "waits", host.waits);
    put_number(&out, "pinned_limit", host.pinned_limit);
    pw_write(&out, "\"pool\":\"%s\"},", host.jemalloc ? "jemalloc" : "pageweave");
    put_offload(&out);
    pw_write(&out, "}");
    return out.length;
}

pageweave_status pageweave_validate(void) {
    PW_REFUSE_IN_CHILD();
    pw_device *device = NULL;
    for (int ordinal = 0; (device = pw_device_next(&ordinal));) {
        pw_lock(&device->lock);
        pageweave_status status = pw_device_validate(device);
        pw_unlock(&device->lock);
        PW_TRY(status);
    }
    PW_TRY(pw_managers_validate());
    PW_TRY(pw_store_validate());
    PW_TRY(pw_disk_validate());
    return pw_host_validate();
}
