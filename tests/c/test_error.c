/* The facts of a shortage, and the message for C. test_message.py has the advice. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/c/paged.h"
#include "tests/c/storage.h"

static const char *error_for(size_t size) {
    ck_assert_ptr_null(pageweave_malloc(size, 0, NULL));
    return pageweave_last_error();
}

static void grow_by_concatenation(void) {
    void *so_far = NULL, *larger = NULL;
    for (size_t size = 8 * MIB; (larger = pageweave_malloc(size, 0, NULL)); size += 8 * MIB) {
        OK(pageweave_release(so_far));
        so_far = larger;
    }
}

static void fill_with(unsigned flags) {
    void *block = NULL;
    while (!pageweave_allocate(&block, 4 * MIB, 0, NULL, flags))
        continue;
}

static void load_weights(void) { fill_with(0); }

static void run_forward(void) { fill_with(PAGEWEAVE_ACTIVATION); }

/* Each small block lies in what was a large one. */
static void leave_holes(void) {
    void *large[6];
    for (int i = 0; i < COUNT(large); i++) {
        OK(pageweave_release(allocate(20 * MIB, NULL)));
        allocate(2 * MIB, NULL);
        large[i] = allocate(18 * MIB, NULL);
    }
    for (int i = 0; i < COUNT(large); i++)
        OK(pageweave_release(large[i]));
    error_for(100 * MIB);
}

static void spill_all(void) {
    static tensor saved[8];
    pageweave_manager *manager = new_manager();
    for (int i = 0; i < COUNT(saved); i++)
        OK(save(&saved[i], manager, MIB, PAGEWEAVE_MOVE_WHEN_NEEDED, NULL));
    fill_with(0);
}

static const struct {
    const char *card, *options;
    void (*run)(void);
    const char *words;
} failures[] = {
    {"", "", load_weights, "CUDA out of memory. Tried to allocate 4.00 MiB. GPU 0 has a total"},
    {"", "", load_weights, "\nOn the GPU: temporaries 128.00 MiB, free 0 bytes.\nOn the host: "},
    {"", "", load_weights, "add overflow:auto to PAGEWEAVE_CONF"},
    {"", "", run_forward, "activations 128.00 MiB"},
    {"vmm:off", "", leave_holes, "cache 108.00 MiB"},
    {"", "device_limit:64M", load_weights, "device_limit or the memory fraction is 64.00 MiB"},
    {"", "offload:auto", spill_all, "On the host: activations 8.00 MiB"},
    {"", "offload:auto,host_limit:4M", spill_all, "host_limit is 4.00 MiB"},
    {"", "overflow:1G,pinned_limit:8M", load_weights, "pinned_limit ran out"},
    {"pinned:8M", "overflow:1G", load_weights, "the driver refused to pin"},
    {"others:20M", "", load_weights, "Other processes on this GPU: other-job (pid 4242424, 20.00"},
    {"others:100M,nvml:off", "", load_weights, "runtime and other processes 100.00 MiB"},
};

static void start_small(const char *card, const char *options) {
    simgpu_configure("memory:128M,data:sparse");
    start(card, options);
    said();
}

TEST_LOOP(the_error_names_what_ran_out, COUNT(failures)) {
    start_small(failures[_i].card, failures[_i].options);
    failures[_i].run();
    CONTAINS(pageweave_last_error(), failures[_i].words);
}
END_TEST

TEST(a_gpu_may_have_no_room_for_a_context) {
    simgpu_configure("memory:128M,context:8M,others:125M");
    CONTAINS(error_for(MIB), "GPU 0 has no room even for a CUDA context.\nOther processes on");
    ck_assert_uint_eq(shortage().capacity, 0);
    ck_assert(!pageweave_host_can_pin(MIB));
}
END_TEST

TEST(the_facts_have_the_request_the_limits_and_the_present_labels) {
    start_small("", "device_limit:64M,headroom:8M,ram:12G,pinned_limit:1G");
    void *weights = allocate(40 * MIB, NULL);
    error_for(30 * MIB);
    OK(pageweave_label(weights, PAGEWEAVE_WEIGHTS));
    OK(pageweave_label_host(PAGEWEAVE_OPTIMIZER_STATE, 5 * MIB, 0));
    pageweave_shortage facts = shortage();
    const size_t pairs[][2] = {{facts.size, 30 * MIB},
                               {facts.capacity, 128 * MIB},
                               {facts.limit, 64 * MIB},
                               {facts.usable, 64 * MIB},
                               {facts.reserved, 40 * MIB},
                               {facts.largest_block, 40 * MIB},
                               {facts.gpu[PAGEWEAVE_WEIGHTS], 40 * MIB},
                               {facts.host[PAGEWEAVE_OPTIMIZER_STATE], 5 * MIB},
                               {facts.labelled_on_host, 5 * MIB},
                               {facts.ram, 12 * GIB},
                               {facts.ranks, 1},
                               {facts.host_limit, 8 * GIB},
                               {facts.host_limit_option, SIZE_MAX},
                               {facts.pinned_limit_option, GIB},
                               {facts.overflow_option, 0}};
    for (int i = 0; i < COUNT(pairs); i++)
        REQUIRE(pairs[i][0] == pairs[i][1], "fact %d is %zu", i, pairs[i][0]);
}
END_TEST

static void *ask_for_facts(void *status) {
    pageweave_shortage facts;
    *(pageweave_status *)status = pageweave_get_shortage(&facts, sizeof facts);
    return NULL;
}

static void ask_in_child(void *status) {
    ask_for_facts(status);
    leave_child(*(pageweave_status *)status == PAGEWEAVE_OK);
}

TEST(a_shortage_is_its_own_threads) {
    start_small("", "");
    load_weights();
    pthread_t thread;
    pageweave_status status = PAGEWEAVE_OK;
    ck_assert_int_eq(in_child(ask_in_child, &status), 0);
    ck_assert(!pthread_create(&thread, NULL, ask_for_facts, &status));
    ck_assert(!pthread_join(thread, NULL));
    ck_assert_int_eq(status, PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_uint_eq(shortage().size, 4 * MIB);
}
END_TEST

TEST(a_block_that_keeps_growing_is_noticed) {
    start_small("", "");
    grow_by_concatenation();
    ck_assert_uint_ge(shortage().replacements, 4);
    ck_assert_uint_eq(shortage().grown_size, shortage().size - 8 * MIB);
}
END_TEST

static const struct {
    const char *card, *options;
    pageweave_refusal remapping;
} fragmented[] = {{"vmm:off", "", PAGEWEAVE_UNSUPPORTED},
                  {"", "vmm:off", PAGEWEAVE_TURNED_OFF},
                  {"", "page_size:16M", PAGEWEAVE_NOT_REFUSED}};

TEST_LOOP(the_facts_say_why_holes_were_not_joined, COUNT(fragmented)) {
    start_small(fragmented[_i].card, fragmented[_i].options);
    leave_holes();
    ck_assert_int_eq(shortage().remapping, fragmented[_i].remapping);
    ck_assert_uint_ge(shortage().gpu[PAGEWEAVE_CACHE] + shortage().gpu[PAGEWEAVE_UNUSED],
                      100 * MIB);
}
END_TEST

TEST_LOOP(other_gpus_and_processes_are_described, 2) {
    start_small(_i ? "devices:3,others:100M,nvml:off" : "devices:3,others:100M", "");
    load_weights();
    pageweave_shortage facts = shortage();
    ck_assert_int_eq(facts.knows_own_share, !_i);
    ck_assert_uint_eq(facts.free_on[2], 128 * MIB);
    ck_assert_uint_eq(facts.free_on[3], 0);
}
END_TEST

TEST(a_full_host_is_not_blamed_for_a_request_beyond_the_limit) {
    start_small("", "headroom:0,offload:all,device_limit:16M,host_limit:10M");
    OK(open_pager());
    for (size_t i = 0; make_paged(&pageds[i], 4 * MIB, NULL) == PAGEWEAVE_OK; i++)
        OK(use_paged(&pageds[i], 1, NULL, 0));
    ck_assert(shortage().host_was_full);
    error_for(20 * MIB);
    ck_assert(!shortage().host_was_full);
}
END_TEST

static const struct {
    const char *card, *options;
    pageweave_refusal refusal;
    const char *words;
} full_hosts[] = {
    {"", "", PAGEWEAVE_TURNED_OFF, "10.00 MiB. To go on to a disk, add disk:FOLDER"},
    {"", "disk:.,disk_limit:12M", PAGEWEAVE_OVER_BUDGET, "So is the disk: disk_limit is 12.00 MiB"},
    {"disk:14M", "disk:.,disk_limit:1G", PAGEWEAVE_DISK_FULL, "has no space left"},
};

TEST_LOOP(a_full_host_is_told_with_what_kept_the_rest_off_the_disk, COUNT(full_hosts)) {
    char options[200];
    snprintf(options, sizeof options, "headroom:0,offload:all,device_limit:16M,host_limit:10M,%s",
             full_hosts[_i].options);
    enter_scratch_folder();
    start_small(full_hosts[_i].card, options);
    OK(open_pager());
    for (size_t i = 0; make_paged(&pageds[i], 4 * MIB, NULL) == PAGEWEAVE_OK; i++)
        OK(use_paged(&pageds[i], 1, NULL, 0));
    CONTAINS(pageweave_last_error(), full_hosts[_i].words);
    bool has_disk = *full_hosts[_i].options;
    ck_assert(!!strstr(pageweave_last_error(), "\nOn the disk: temporaries ") == has_disk);
    pageweave_shortage facts = shortage();
    ck_assert_int_eq(facts.disk_refusal, full_hosts[_i].refusal);
    ck_assert(!!facts.disk_folder == has_disk);
    ck_assert_uint_eq(facts.disk_limit_option, has_disk ? facts.disk_limit : SIZE_MAX);
    ck_assert_uint_eq(facts.disk[PAGEWEAVE_TEMPORARIES], has_disk ? 12 * MIB : 0);
}
END_TEST

TEST(a_trial_of_pinning_finds_the_cap_and_is_given_back) {
    start_small("pinned:2G", "");
    allocate(MIB, NULL);
    int64_t pinned = counter("pinned");
    ck_assert(pageweave_host_can_pin(1200 * MIB));
    ck_assert(pageweave_host_can_pin(GIB));
    ck_assert(!pageweave_host_can_pin(3600 * MIB));
    ck_assert_int_eq(counter("pinned"), pinned);
}
END_TEST

static int calls;

static int count_call(int device) { return device + !++calls; }

static void never(void) { abort(); }

TEST(a_binding_with_the_former_callbacks_is_told_that_they_are_ignored) {
    struct {
        pageweave_binding kept;
        void (*advise)(void), (*survey)(void), (*failed)(void);
    } former = {{count_call, NULL}, never, never, never};
    start_small("", "");
    pageweave_set_binding(&former.kept, sizeof former);
    CONTAINS(said(), "ignores every callback but free_cached and is_trial");
    CONTAINS(error_for(GIB), "On the GPU");
    ck_assert_int_eq(calls, 1);
}
END_TEST

TEST(a_binding_that_reports_gets_no_thread_and_no_notice) {
    pageweave_take_over_reporting();
    start_small("", "verbose:10ms,report:page.html");
    allocate(MIB, NULL);
    usleep(50000);
    ck_assert(!strstr(said(), "no report") && !strstr(said(), "host: "));
}
END_TEST
