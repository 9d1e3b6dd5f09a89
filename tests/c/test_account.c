/* The account, and what is said of it while a job runs. */
#include <stdio.h>
#include <unistd.h>

#include "tests/c/paged.h"
#include "tests/c/storage.h"

static size_t on(int place, pageweave_kind kind) {
    size_t bytes[PAGEWEAVE_KINDS];
    pageweave_get_account(place, bytes, PAGEWEAVE_KINDS);
    return bytes[kind];
}

static size_t all_on(int place) {
    size_t sum = 0;
    for (pageweave_kind kind = 0; kind < PAGEWEAVE_KINDS; kind++)
        sum += on(place, kind);
    return sum;
}

TEST(a_device_adds_up_to_its_capacity) {
    start("memory:64M,context:6M,others:10M", "headroom:0,overflow:64M");
    said();
    ck_assert_uint_eq(all_on(0), 0);
    void *weights = allocate(9 * MIB, NULL), *saved = NULL;
    OK(pageweave_allocate(&saved, 4 * MIB, 0, NULL, PAGEWEAVE_ACTIVATION));
    allocate(2 * MIB, NULL);
    OK(pageweave_label(weights, PAGEWEAVE_WEIGHTS));
    OK(pageweave_label(allocate(60 * MIB, NULL), PAGEWEAVE_KV_CACHE));
    const size_t mebibytes[PAGEWEAVE_KINDS] = {9, 0, 0, 4, 0, 2, 1, 6, 10, 32};
    for (pageweave_kind kind = 0; kind < PAGEWEAVE_KINDS; kind++)
        ck_assert_uint_eq(on(0, kind), mebibytes[kind] * MIB);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_KV_CACHE), 60 * MIB);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_TEMPORARIES), 0);

    ck_assert_int_eq(pageweave_label(weights, PAGEWEAVE_CACHE), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_label(&saved, PAGEWEAVE_WEIGHTS), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_label_host(PAGEWEAVE_KINDS, 0, 0), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_ptr_null(pageweave_kind_name(PAGEWEAVE_KINDS));
}
END_TEST

TEST(the_host_counts_each_byte_once) {
    start("memory:64M", "ram:1G");
    pageweave_host_copy *copy = NULL;
    OK(pageweave_write_back(&copy, allocate(3 * MIB, NULL), 3 * MIB, 0, NULL));
    allocate_host(5 * MIB);
    allocate_host(2 * MIB);
    OK(pageweave_label_host(PAGEWEAVE_OPTIMIZER_STATE, 105 * MIB, 5 * MIB));
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_ACTIVATIONS), 3 * MIB);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_OPTIMIZER_STATE), 105 * MIB);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_TEMPORARIES), 2 * MIB);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_CACHE) + 10 * MIB,
                      host_stats().pinned_bytes.current);
    size_t bytes[PAGEWEAVE_KINDS], sum = 0;
    pageweave_get_account(PAGEWEAVE_HOST, bytes, PAGEWEAVE_KINDS);
    for (pageweave_kind kind = 0; kind < PAGEWEAVE_KINDS; kind++)
        sum += bytes[kind];
    ck_assert_uint_eq(sum, GIB);
    ck_assert_int_eq(host_stats().pinned_limit, GIB / 2);
    pageweave_discard(copy);
}
END_TEST

TEST_LOOP(a_label_follows_a_paged_buffer_to_the_host_and_back, 2) {
    start("memory:16M", "headroom:0,offload:all");
    OK(open_pager());
    allocate(100, NULL);
    OK(make_paged(pageds, 4 * MIB, NULL));
    pageds->exposure = _i ? PAGEWEAVE_ESCAPES : 0;
    OK(pageweave_label(pageds->words, PAGEWEAVE_GRADIENTS));
    squeeze();
    ck_assert_uint_eq(on(0, PAGEWEAVE_GRADIENTS), 0);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_GRADIENTS), 4 * MIB);
    ck_assert_int_eq(pageweave_buffer_label(pageds->buffer, PAGEWEAVE_UNUSED),
                     PAGEWEAVE_INVALID_ARGUMENT);
    pageweave_kind kind = _i ? PAGEWEAVE_GRADIENTS : PAGEWEAVE_WEIGHTS;
    OK(pageweave_buffer_label(pageds->buffer, kind));
    OK(use_paged(pageds, 1, NULL, _i ? PAGEWEAVE_WIRES : 0));
    ck_assert_uint_eq(on(0, kind), 4 * MIB);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, kind), 0);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_ACTIVATIONS), 0);
}
END_TEST

TEST(the_disk_adds_up_to_its_limit_and_its_bytes_are_not_the_hosts) {
    enter_scratch_folder();
    start("memory:32M", "headroom:0,offload:all,host_limit:4M,disk:.,disk_limit:64M");
    OK(open_pager());
    allocate(100, NULL);
    OK(make_paged(pageds, 8 * MIB, NULL));
    OK(pageweave_label(pageds->words, PAGEWEAVE_WEIGHTS));
    squeeze();
    ck_assert_uint_eq(on(PAGEWEAVE_DISK, PAGEWEAVE_WEIGHTS), 8 * MIB);
    ck_assert_uint_eq(on(PAGEWEAVE_DISK, PAGEWEAVE_UNUSED), 56 * MIB);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_WEIGHTS), 0);
    ck_assert_uint_eq(on(PAGEWEAVE_HOST, PAGEWEAVE_ACTIVATIONS), 0);

    OK(use_paged(pageds, 1, NULL, 0));
    pageweave_host_copy *copy = NULL;
    OK(pageweave_write_back(&copy, allocate(6 * MIB, NULL), 6 * MIB, 0, NULL));
    ck_assert_uint_eq(on(PAGEWEAVE_DISK, PAGEWEAVE_WEIGHTS), 0);
    ck_assert_uint_eq(on(PAGEWEAVE_DISK, PAGEWEAVE_CACHE), 8 * MIB);
    ck_assert_uint_eq(on(PAGEWEAVE_DISK, PAGEWEAVE_ACTIVATIONS), 6 * MIB);
    ck_assert_uint_eq(all_on(PAGEWEAVE_DISK), 64 * MIB);
    pageweave_discard(copy);
    ck_assert_int_eq(offload_stats().disk_bytes.current, 8 * MIB);

    said();
    pageweave_log_account();
    CONTAINS(said(), "; disk: cache 8.00 MiB, free 56.00 MiB; since the last line");
    CONTAINS(said(), " written to the disk, 8.00 MiB read from it");
    char json[4096];
    pageweave_stats_json(json, sizeof json);
    CONTAINS(json, "\"disk_bytes\":8388608,\"peak_disk_bytes\":14680064,\"disk_limit\":67108864,");
    CONTAINS(json, "\"bytes_from_disk\":8388608,");
}
END_TEST

static char spans[4096];
static int depth;

static void *begin(const char *name) {
    if (!strstr(spans, name))
        snprintf(spans + strlen(spans), sizeof spans - strlen(spans), "%s ", name);
    depth++;
    return &depth;
}

static void end(void *span) { --*(int *)span; }

TEST(copies_and_stalls_have_spans) {
    pageweave_set_profiler(begin, end);
    start("memory:64M,pinned:1M", "headroom:0,offload:all");
    said();
    OK(open_pager());
    allocate(100, NULL);
    OK(make_paged(pageds, 48 * MIB, NULL));
    /* Now and then the workers are done before anyone waits. */
    for (int tries = 0; tries < 100 && !strstr(spans, "stall"); tries++) {
        squeeze();
        OK(use_paged(pageds, 1, NULL, 0));
    }
    const char *names[] = {"copy_to_host", "copy_to_device", "make_room", "late_fetch", "stall"};
    for (int i = 0; i < COUNT(names); i++)
        CONTAINS(spans, names[i]);
    ck_assert_int_eq(depth, 0);
}
END_TEST

TEST(verbose_logs_at_intervals_with_no_binding) {
    pageweave_host_copy *copy = NULL;
    said();
    start("memory:64M", "verbose:10ms,report:page.html");
    OK(pageweave_write_back(&copy, allocate(4 * MIB, NULL), 4 * MIB, 0, NULL));
    while (!strstr(said(), "since the last line 0 bytes out"))
        usleep(1000);
    CONTAINS(said(), "GPU 0: temporaries 4.00 MiB, free 60.00 MiB; host: activations 4.00 MiB");
    CONTAINS(said(), "since the last line 4.00 MiB out, 0 bytes in, 0 late fetches");
    CONTAINS(said(), "there will be no report");
    ck_assert_ptr_null(strstr(said(), "disk"));
    ck_assert_uint_eq(all_on(PAGEWEAVE_DISK), 0);
    pageweave_discard(copy);
}
END_TEST
