/* Misuse, forks, exits, and machines that lack something. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "allocator/base/context.h"
#include "tests/c/stand_ins.h"
#include "tests/c/storage.h"

static void free_twice(void *block) {
    pageweave_free(block, 0, 0, NULL);
    pageweave_free(block, 0, 0, NULL);
}

TEST(a_double_or_foreign_free_is_named) {
    start("memory:8M", "overflow:16M");
    said();
    char *blocks[] = {allocate(100, NULL), allocate(4 * MIB, NULL), allocate(12 * MIB, NULL)};
    for (int i = 0; i < COUNT(blocks); i++) {
        ck_assert_int_eq(pageweave_release(blocks[i] + 512), PAGEWEAVE_INVALID_ARGUMENT);
        OK(pageweave_release(blocks[i]));
        ck_assert_int_eq(pageweave_release(blocks[i]), PAGEWEAVE_INVALID_ARGUMENT);
        CONTAINS(pageweave_last_error(), "already freed, or not from pageweave");
        ck_assert_int_eq(pageweave_record_stream(blocks[i], 0, NULL), PAGEWEAVE_INVALID_ARGUMENT);
        ck_assert_int_eq(pageweave_describe(blocks[i], &(pageweave_block_info){0}, 8),
                         PAGEWEAVE_INVALID_ARGUMENT);
    }
}
END_TEST

static void allocate_and_free_twice(void *unused) {
    (void)unused;
    start("", "");
    free_twice(allocate(100, NULL));
}

TEST(the_plain_function_aborts_at_a_double_free) {
    said();
    ck_assert(aborts(allocate_and_free_twice, NULL));
    CONTAINS(said(), "already freed");
}
END_TEST

TEST_LOOP(sizes_at_both_ends_and_bad_devices, 2) {
    start("", _i ? "overflow:1G" : "");
    said();
    ck_assert_ptr_null(pageweave_malloc(0, 0, NULL));
    pageweave_free(NULL, 0, 0, NULL);
    OK(pageweave_record_stream(NULL, 0, NULL));
    for (size_t below = 0; below < 8 * MIB; below = 8 * below + 1) {
        ck_assert_ptr_null(pageweave_malloc(SIZE_MAX - below, 0, NULL));
        ck_assert_uint_gt(shortage().size, shortage().capacity);
    }
    const int devices[] = {-1, 1, 64, INT32_MAX, INT32_MIN};
    for (int i = 0; i < COUNT(devices); i++) {
        ck_assert_ptr_null(pageweave_malloc(1, devices[i], NULL));
        CONTAINS(said(), "there is no GPU");
        ck_assert_int_ne(pageweave_enable_peer(0, devices[i]), PAGEWEAVE_OK);
        ck_assert_int_ne(pageweave_enable_peer(devices[i], 0), PAGEWEAVE_OK);
        ck_assert_int_ne(pageweave_set_memory_fraction(devices[i], 1), PAGEWEAVE_OK);
        ck_assert_int_ne(pageweave_largest_block(devices[i], &(size_t){0}), PAGEWEAVE_OK);
        ck_assert_int_ne(pageweave_record_stream(&i, devices[i], NULL), PAGEWEAVE_OK);
        ck_assert_int_ne(pageweave_host_record_stream(&i, devices[i], NULL), PAGEWEAVE_OK);
        ck_assert_uint_eq(pageweave_list_extents(devices[i], NULL, 0), 0);
        pageweave_reset_device_stats(devices[i], PAGEWEAVE_RESET_PEAKS);
    }
}
END_TEST

TEST(the_per_thread_stream_serves_blocks_but_cannot_be_recorded) {
    start("", "");
    void *block = pageweave_malloc(4 * MIB, 0, CU_STREAM_PER_THREAD);
    stamp(block, 4 * MIB, 1, CU_STREAM_PER_THREAD);
    ck_assert_int_eq(pageweave_record_stream(block, 0, CU_STREAM_PER_THREAD),
                     PAGEWEAVE_INVALID_ARGUMENT);
    OK(pageweave_release(block));
    stamp(allocate(4 * MIB, CU_STREAM_LEGACY), 4 * MIB, 2, NULL);
    ck_assert_ptr_eq(pageweave_malloc(4 * MIB, 0, CU_STREAM_PER_THREAD), block);
}
END_TEST

static const char *const lacking[][2] = {
    {"stub:on", "the CUDA Toolkit's stub"},
    {"devices:0", "CUDA_ERROR_NO_DEVICE"},
    {"others:24G", "no room even for a CUDA context"},
};

TEST_LOOP(a_machine_that_cannot_serve_is_named, COUNT(lacking)) {
    void *block = NULL;
    simgpu_configure(lacking[_i][0]);
    ck_assert_int_ne(pageweave_allocate(&block, 1, 0, NULL, 0), PAGEWEAVE_OK);
    CONTAINS(pageweave_last_error(), lacking[_i][1]);
    ck_assert_int_ne(pageweave_host_allocate(&block, 1), PAGEWEAVE_OK);
    ck_assert_int_ne(pageweave_manager_open(&(pageweave_manager *){NULL}, 0, &storage_owner,
                                            sizeof storage_owner),
                     PAGEWEAVE_OK);
}
END_TEST

static atomic_bool stopping;
static tensor inherited;
static void *inherited_block;
static pageweave_manager *inherited_manager;

static pageweave_host_copy *inherited_copy;

static void *hold_the_locks(void *unused) {
    tensor own = {0};
    pageweave_manager *manager = new_manager();
    while (!stopping) {
        OK(pageweave_host_release(allocate_host(100)));
        OK(save(&own, manager, 4 * KIB, PAGEWEAVE_MOVE_NOW, NULL));
        discard(&own);
        OK(pageweave_configure("", NULL, 0));
    }
    return unused;
}

static void use_everything_in_the_child(void *host_block) {
    void *block = NULL;
    char text[4096];
    pageweave_offload_mode mode = 0;
    pageweave_rows row = {&(size_t){0}, 1, 1};
    alarm(20);
    bool refused =
        pageweave_allocate(&block, 1, 0, NULL, 0) && pageweave_host_allocate(&block, 1) &&
        pageweave_record_stream(inherited_block, 0, NULL) &&
        pageweave_host_record_stream(host_block, 0, NULL) &&
        pageweave_describe(inherited_block, &(pageweave_block_info){0}, 8) &&
        pageweave_manager_open(&(pageweave_manager *){NULL}, 0, &storage_owner,
                               sizeof storage_owner) &&
        pageweave_buffer_open(&(pageweave_buffer *){NULL}, inherited_manager, 1, NULL) &&
        pageweave_buffer_save(inherited.buffer, (pageweave_save){0}, NULL, 0) &&
        pageweave_buffer_acquire(inherited.buffer, NULL, 0) &&
        pageweave_buffer_release(inherited.buffer, NULL, 0) &&
        pageweave_manager_flush(inherited_manager, NULL) &&
        pageweave_manager_advance(inherited_manager, NULL) &&
        pageweave_manager_plan(inherited_manager, NULL, 0) &&
        pageweave_working_room(0, &(size_t){0}) &&
        pageweave_buffer_read_rows(inherited.buffer, row, NULL, NULL) &&
        pageweave_window_open(&(pageweave_window *){NULL}, &block, inherited.buffer, 0, 1, row,
                              NULL, 0) &&
        pageweave_switch_stream(0, NULL, NULL) && pageweave_restore(inherited_copy, NULL, NULL) &&
        pageweave_validate() && strstr(pageweave_last_error(), "spawn");
    pageweave_discard(inherited_copy);
    pageweave_reset_host_stats(PAGEWEAVE_RESET_PEAKS);
    pageweave_manager_begin_operator(inherited_manager, 0);
    bool harmless = pageweave_buffer_choose(inherited.buffer, 1, row, 0) == PAGEWEAVE_WHOLE &&
                    pageweave_manager_portion(inherited_manager) == SIZE_MAX &&
                    !pageweave_manager_yield(inherited_manager) &&
                    !pageweave_buffer_close(inherited.buffer) &&
                    !pageweave_release(inherited_block) && !pageweave_host_release(host_block) &&
                    !pageweave_empty_cache() && !pageweave_host_empty_cache() &&
                    pageweave_stats_json(text, sizeof text) && !pageweave_get_offload_mode(&mode);
    leave_child(!(refused && harmless));
}

TEST(a_fork_while_another_thread_holds_our_locks) {
    pthread_t thread;
    start("pinned:1M", "");
    inherited_manager = new_manager();
    OK(save(&inherited, inherited_manager, MIB, PAGEWEAVE_MOVE_NOW, NULL));
    inherited_block = allocate(MIB, NULL);
    OK(pageweave_write_back(&inherited_copy, inherited_block, MIB, 0, NULL));
    said();
    void *host_block = allocate_host(100);
    ck_assert_int_eq(pthread_create(&thread, NULL, hold_the_locks, NULL), 0);
    for (int round = 0; round < 40; round++)
        ck_assert_int_eq(in_child(use_everything_in_the_child, host_block), 0);
    stopping = true;
    pthread_join(thread, NULL);
    OK(acquire(&inherited, NULL));
}
END_TEST

static void leave_with_copies_in_flight(void *interrupted) {
    static tensor saved[8];
    start("pinned:1M", "verbose,trace:trace.csv");
    pageweave_manager *manager = new_manager();
    for (int i = 0; i < COUNT(saved); i++) {
        OK(make(&saved[i], manager, 8 * MIB, NULL));
        drop(&saved[i]);
        OK(save_again(&saved[i], (pageweave_save){.urgency = PAGEWEAVE_MOVE_WHEN_IDLE}, NULL));
    }
    if (interrupted) {
        signal(SIGINT, SIG_DFL);
        kill(getpid(), SIGINT);
    }
    exit(0);
}

TEST(exit_and_ctrl_c_with_copies_in_flight) {
    char first[64] = "";
    enter_scratch_folder();
    said();
    ck_assert_int_eq(in_child(leave_with_copies_in_flight, NULL), 0);
    CONTAINS(said(), "offload: 64.00 MiB to the host");
    ck_assert_int_eq(WTERMSIG(in_child(leave_with_copies_in_flight, first)), SIGINT);
    CONTAINS(said(), "goes to trace.csv.1");
    FILE *trace = fopen("trace.csv", "r");
    ck_assert_str_eq(fgets(first, sizeof first, trace), "# pageweave trace 1\n");
    CONTAINS(fgets(first, sizeof first, trace), ",8388608,0,0\n");
    fclose(trace);
}
END_TEST

TEST(a_trace_that_cannot_be_written_is_named) {
    start("", "trace:/proc/no/such/folder");
    said();
    ck_assert_ptr_null(pageweave_malloc(1, 0, NULL));
    CONTAINS(said(), "cannot write the trace to /proc/no/such/folder");
}
END_TEST

static const char *contents_of(const char *path) {
    static char text[1024];
    FILE *file = fopen(path, "r");
    ck_assert_ptr_nonnull(file);
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return text;
}

static void allocate_late(void) {
    if (!pw_forked)
        allocate(333, NULL);
}

static void exit_now(void *unused) {
    pageweave_mark_step();
    exit(unused != NULL);
}

static void trace_two_cards_a_fork_and_an_exit(void *unused) {
    atexit(allocate_late);
    start("devices:2", "trace:trace.csv");
    int tracing = 0;
    OK(pageweave_get_tracing(&tracing));
    ck_assert(tracing);
    pageweave_mark_step();
    allocate(111, NULL);
    pageweave_mark_step();
    pageweave_malloc(222, 1, NULL);
    exit(in_child(exit_now, unused));
}

TEST(a_trace_has_each_line_once_and_replaces_no_file) {
    enter_scratch_folder();
    said();
    fclose(fopen("trace.csv", "w"));
    ck_assert_int_eq(in_child(trace_two_cards_a_fork_and_an_exit, NULL), 0);
    ck_assert_str_eq(said(), "pageweave: trace.csv exists, so this trace goes to trace.csv.1\n");
    ck_assert_str_eq(contents_of("trace.csv"), "");
    int length = 0;
    const char *text = contents_of("trace.csv.1");
    sscanf(text, "# pageweave trace 1 a,%*[0-9],111,0,0 s a,%*[0-9],222,0,1 a,%*[0-9],333,0,0 %n",
           &length);
    ck_assert_msg(length && !text[length], "the trace is '%s'", text);
}
END_TEST

TEST(a_trace_that_runs_out_of_room_says_so_once_and_the_job_goes_on) {
    struct rlimit before;
    enter_scratch_folder();
    start("", "trace:trace.csv");
    said();
    signal(SIGXFSZ, SIG_IGN);
    allocate(100, NULL);
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){32 * KIB, before.rlim_max});
    for (int i = 0; i < 4000; i++)
        OK(pageweave_release(allocate(100, NULL)));
    setrlimit(RLIMIT_FSIZE, &before);
    ck_assert_str_eq(said(), "pageweave: the trace ends early: File too large\n");
}
END_TEST
