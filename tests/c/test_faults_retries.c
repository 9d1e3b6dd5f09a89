/* Fails each call of a scenario in turn. The step that meets the fault must name it and leave the
 * heap valid, and must then work when it is tried again. */
#include <dirent.h>
#include <errno.h>
#include <sys/wait.h>

#include "allocator/base/context.h"
#include "tests/c/stand_ins.h"

enum { NO_FAULT_FIRED = 77 };

#define HOST "host memory"

typedef struct {
    void (*run)(void);
    const char *card, *call;
    const char *message; /* that a failure may have, if it does not name the call */
} scenario;

static const scenario *playing;
static unsigned nth;

static void begin_faults(void) {
    if (strcmp(playing->call, HOST) != 0)
        simgpu_fail(playing->call, nth, true, CUDA_ERROR_UNKNOWN);
    else
        fail_host(nth, true);
}

static void end_faults(void) {
    simgpu_fail(NULL, 0, false, 0);
    fail_host(0, false);
}

static bool needs_retry(pageweave_status status) {
    if (status == PAGEWEAVE_OK)
        return false;
    end_faults();
    if (!playing->message || !strstr(pageweave_last_error(), playing->message))
        CONTAINS(pageweave_last_error(), playing->call);
    OK(pageweave_validate());
    return true;
}

#define STEP(call)                                                                                 \
    if (needs_retry(call))                                                                         \
    OK(call)

static void *step_block(size_t size, CUstream stream) {
    void *block = NULL;
    STEP(pageweave_allocate(&block, size, 0, stream, 0));
    stamp(block, size, size, stream);
    return block;
}

static void share(void) {
    void *block = allocate(4 * MIB, NULL), *mapped = NULL;
    pageweave_export_info info;
    int descriptors[2];
    stamp(block, 4 * MIB, 1, NULL);
    int64_t addresses = counter("addresses");
    begin_faults();
    STEP(pageweave_export(block, &info, sizeof info));
    OK(pageweave_export_descriptors(block, descriptors, COUNT(descriptors)));
    REQUIRE(descriptors[1] >= 0 || counter("faults"), "a page has no descriptor");
    STEP(pageweave_import(&mapped, &info.ticket, 0));
    STEP(pageweave_enable_peer(0, 1));
    check_stamp(mapped, 4 * MIB, 1, NULL);
    STEP(pageweave_close_import(mapped));
    REQUIRE(counter("addresses") == addresses, "the import has kept its addresses");
    OK(pageweave_release(block));
}

static void find_contexts(void) {
    pw_context *context = NULL;
    use_device(1);
    begin_faults();
    STEP(pw_context_any(&context));
    ck_assert_int_eq(context->ordinal, 0);
    STEP(pw_contexts_synchronize_active());
    OK(pw_context_get(1, &context));
    ck_assert_uint_gt(context->last_finished, 0);
}

static void outlive_streams(void) {
    OK(pageweave_release(allocate(100, NULL)));
    begin_faults();
    for (int round = 0; round < 4; round++) {
        CUstream stream = new_stream();
        void *block = step_block(20 * MIB, stream);
        DRIVER(cuStreamDestroy(stream));
        OK(pageweave_release(block));
    }
    CUstream other = new_stream();
    void *block = step_block(2 * MIB, CU_STREAM_PER_THREAD);
    STEP(pageweave_record_transient_stream(block, 0, other));
    OK(pageweave_release(block));
}

/* The last block needs the pages of several gaps. */
static void fill_gaps(void) {
    void *blocks[6];
    for (int i = 0; i < COUNT(blocks); i++)
        blocks[i] = allocate(2 * MIB, NULL);
    for (int i = 0; i < COUNT(blocks); i += 2)
        OK(pageweave_release(blocks[i]));
    OK(pageweave_empty_cache());
    for (int i = 1; i < COUNT(blocks) - 1; i += 2)
        OK(pageweave_release(blocks[i]));
    begin_faults();
    OK(pageweave_release(step_block(10 * MIB, NULL)));
    OK(pageweave_release(blocks[COUNT(blocks) - 1]));
}

static void fill_a_slab(void) {
    void *blocks[8] = {allocate(100, NULL)};
    begin_faults();
    for (int i = 1; i < COUNT(blocks); i++)
        blocks[i] = step_block(KIB, NULL);
    for (int i = 0; i < COUNT(blocks); i++)
        OK(pageweave_release(blocks[i]));
}

static const scenario scenarios[] = {
    {share, "devices:2", HOST, "cannot listen for other processes"},
    {share, "devices:2", "cuCtxPushCurrent_v2", NULL},
    {share, "devices:2", "cuCtxSynchronize", NULL},
    {share, "devices:2", "cuMemAddressReserve", NULL},
    {share, "devices:2", "cuMemExportToShareableHandle", NULL},
    {share, "devices:2", "cuMemImportFromShareableHandle", NULL},
    {share, "devices:2", "cuMemMap", NULL},
    {share, "devices:2", "cuMemSetAccess", NULL},
    {find_contexts, "devices:2", "cuDeviceGetCount", NULL},
    {find_contexts, "devices:2", "cuDeviceGet", NULL},
    {find_contexts, "devices:2", "cuDevicePrimaryCtxGetState", NULL},
    {find_contexts, "devices:2", "cuCtxSynchronize", NULL},
    {outlive_streams, "memory:256M", "cuCtxSynchronize", NULL},
    {outlive_streams, "memory:32M", "cuCtxSynchronize", NULL},
    {outlive_streams, "memory:32M", "cuCtxPushCurrent_v2", NULL},
    {fill_gaps, "", "cuMemCreate", NULL},
    {fill_a_slab, "", HOST, NULL},
};

static void play(void *unused) {
    (void)unused;
    simgpu_configure("memory:64M");
    start(playing->card, "");
    said();
    playing->run();
    end_faults();
    OK(pageweave_empty_cache());
    OK(pageweave_validate());
    ck_assert_int_eq(counter("held") + counter("mappings"), 0);
    ck_assert_str_eq(simgpu_hazard(), "");
    leave_child(counter("faults") || host_fault_fired() ? 0 : NO_FAULT_FIRED);
}

TEST_LOOP(a_step_that_failed_can_be_tried_again, COUNT(scenarios)) {
    int status = 0;
    playing = &scenarios[_i];
    while (!status) {
        nth++;
        status = in_child(play, NULL);
    }
    ck_assert_msg(WIFEXITED(status) && WEXITSTATUS(status) == NO_FAULT_FIRED,
                  "failing call %u to %s broke something", nth, playing->call);
    ck_assert_uint_gt(nth, 1);
}
END_TEST

static int open_files(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static const char *const listening_calls[] = {"getrandom", "socket", "bind", "listen"};

TEST_LOOP(an_export_that_cannot_listen_says_why_and_may_be_repeated, COUNT(listening_calls)) {
    pageweave_export_info info;
    start("", "");
    void *block = allocate(MIB, NULL), *mapped = NULL;
    OK(pageweave_validate());
    int files = open_files();
    fail_system(listening_calls[_i], EACCES);
    ck_assert_int_eq(pageweave_export(block, &info, sizeof info), PAGEWEAVE_DRIVER_ERROR);
    CONTAINS(pageweave_last_error(), "cannot listen for other processes: Permission denied");
    ck_assert_int_eq(open_files(), files);
    OK(pageweave_export(block, &info, sizeof info));
    OK(pageweave_import(&mapped, &info.ticket, 0));
}
END_TEST

/* Without a refusal, the import must get over the fault. */
static const struct {
    const char *call;
    int error;
    const char *refusal;
} exchanges[] = {
    {"socket", EMFILE, "cannot reach another process: Too many open files"},
    {"connect", ECONNREFUSED, "does not answer"},
    {"send", EPIPE, "does not answer"},
    {"recvmsg", ECONNRESET, "does not answer"},
    {"getsockopt", ENOBUFS, "does not answer"},
    {"setsockopt", ENOBUFS, "does not answer"},
    {"connect", EINTR, NULL},
    {"send", EINTR, NULL},
    {"recvmsg", EINTR, NULL},
    {"accept4", EMFILE, NULL},
};

TEST_LOOP(the_server_outlives_an_exchange_that_fails, COUNT(exchanges)) {
    pageweave_export_info info;
    start("", "page_size:2M");
    void *block = allocate(4 * MIB, NULL), *mapped = NULL;
    stamp(block, 4 * MIB, 1, NULL);
    OK(pageweave_export(block, &info, sizeof info));
    fail_system(exchanges[_i].call, exchanges[_i].error);
    if (exchanges[_i].refusal) {
        ck_assert_int_ne(pageweave_import(&mapped, &info.ticket, 0), PAGEWEAVE_OK);
        CONTAINS(pageweave_last_error(), exchanges[_i].refusal);
    }
    OK(pageweave_import(&mapped, &info.ticket, 0));
    ck_assert(system_fault_fired());
    check_stamp(mapped, 4 * MIB, 1, NULL);
}
END_TEST
