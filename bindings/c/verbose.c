#include "bindings/c/verbose.h"

#include <inttypes.h>
#include <time.h>

#include "allocator/base/thread.h"
#include "allocator/device.h"
#include "bindings/c/account.h"
#include "offload/host/disk.h"

static void summarize(void) {
    if (pw_forked)
        return;
    for (int ordinal = 0; pw_device_next(&ordinal);) {
        pageweave_device_stats stats;
        pageweave_get_device_stats(ordinal - 1, &stats, sizeof stats);
        pw_say("GPU %d: peak %s allocated, %s reserved; %" PRId64 " blocks stitched, %" PRId64
               " pages mapped, %" PRId64 " unmapped, %" PRId64 " requests failed",
               ordinal - 1, PW_SIZE(stats.allocated_bytes[PAGEWEAVE_ALL].peak),
               PW_SIZE(stats.held_bytes[PAGEWEAVE_ALL].peak), stats.stitched_blocks,
               stats.map_calls, stats.unmap_calls, stats.failures);
        if (stats.overflow_blocks.added)
            pw_say("GPU %d: %" PRId64 " blocks overflowed, at most %s at once", ordinal - 1,
                   stats.overflow_blocks.added, PW_SIZE(stats.overflow_bytes.peak));
    }
    pageweave_host_stats host;
    pageweave_get_host_stats(&host, sizeof host);
    pw_say("host pool: peak %s live, %s pinned, %s pageable; %" PRId64 " pins, %" PRId64 " refused",
           PW_SIZE(host.live_bytes.peak), PW_SIZE(host.pinned_bytes.peak),
           PW_SIZE(host.pageable_bytes.peak), host.pinned_chunks.added, host.refused_pins);
    pageweave_offload_stats offload;
    pageweave_get_offload_stats(&offload, sizeof offload);
    if (offload.bytes_to_host)
        pw_say("offload: %s to the host and %s back, %s of it through pageable memory; peak %s "
               "stored; stalled for %.2f s",
               PW_SIZE(offload.bytes_to_host), PW_SIZE(offload.bytes_to_device),
               PW_SIZE(offload.staged_bytes), PW_SIZE(offload.stored_bytes.peak),
               (double)offload.stalled_nanoseconds / 1e9);
    if (pw_disk_is_on())
        pw_say("disk: %s written and %s read; peak %s stored, of a limit of %s",
               PW_SIZE(offload.bytes_to_disk), PW_SIZE(offload.bytes_from_disk),
               PW_SIZE(offload.disk_bytes.peak), PW_SIZE(offload.disk_limit));
}

static int64_t rise(atomic_int_fast64_t *before, int64_t now) {
    return now - atomic_exchange(before, now);
}

static void write_traffic(pw_writer *out) {
    static atomic_int_fast64_t to_host, to_device, late, stalled, written, read;
    pageweave_offload_stats now;
    pageweave_get_offload_stats(&now, sizeof now);
    if (now.bytes_to_host)
        pw_write(out,
                 "; since the last line %s out, %s in, %" PRId64
                 " late fetches, stalled for %" PRId64 " ms",
                 PW_SIZE(rise(&to_host, now.bytes_to_host)),
                 PW_SIZE(rise(&to_device, now.bytes_to_device)), rise(&late, now.late_fetches),
                 rise(&stalled, now.stalled_nanoseconds) / 1000000);
    if (now.bytes_to_disk)
        pw_write(out, ", %s written to the disk, %s read from it",
                 PW_SIZE(rise(&written, now.bytes_to_disk)),
                 PW_SIZE(rise(&read, now.bytes_from_disk)));
}

void pageweave_log_account(void) {
    char text[PW_MESSAGE_BYTES];
    pw_writer out = {text, sizeof text, 0};
    for (int ordinal = 0; pw_device_next(&ordinal);) {
        pw_write(&out, "GPU %d: ", ordinal - 1);
        pw_account account = pw_device_account(ordinal - 1);
        pw_write_account(&out, account.bytes);
        pw_write(&out, "; ");
    }
    pw_write(&out, "host: ");
    pw_account account = pw_host_account();
    pw_write_account(&out, account.bytes);
    account = pw_disk_account();
    if (account.total) {
        pw_write(&out, "; disk: ");
        pw_write_account(&out, account.bytes);
    }
    write_traffic(&out);
    pw_say("%s", text);
}

static atomic_bool exiting;

/* Before the driver's own handler, which was registered earlier. */
static void stop_logging(void) { exiting = true; }

static void *log_at_intervals(void *unused) {
    size_t interval = pw_options_if_fixed()->verbose.milliseconds;
    struct timespec pause = {(time_t)(interval / 1000), (long)(interval % 1000 * 1000000)};
    while (nanosleep(&pause, NULL), !exiting)
        pageweave_log_account();
    return unused;
}

static bool binding_reports;

void pageweave_take_over_reporting(void) { binding_reports = true; }

static void start(void) {
    const pw_options *options = pw_options_if_fixed();
    if (options->report[0] && !binding_reports)
        pw_say("there will be no report, since only backend:pageweave writes one");
    if (options->verbose.on)
        atexit(summarize);
    if (!options->verbose.milliseconds || binding_reports)
        return;
    atexit(stop_logging);
    if (pw_thread_start("pageweave-log", log_at_intervals, NULL))
        pw_say("verbose has no thread, and so gives no lines at intervals");
}

PW_OFF_PATH void pw_start_reporting(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
}
