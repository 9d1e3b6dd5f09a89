/* What the out-of-memory error says, and which setting it names. */
#include <stdlib.h>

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

static void ask_for_most(void) {
    allocate(20 * MIB, NULL);
    error_for(120 * MIB);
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
    {"", "", grow_by_concatenation, "ever larger"},
    {"", "", load_weights, "\nOn the GPU: temporaries 128.00 MiB, free 0 bytes.\nOn the host: "},
    {"", "", run_forward, "activations 128.00 MiB"},
    {"", "", ask_for_most, "nearly the whole card (93%)"},
    {"vmm:off", "", leave_holes, "fragmented: 108.00 MiB is free in the cache"},
    {"vmm:off", "", leave_holes, "this GPU has no virtual memory management"},
    {"", "vmm:off", leave_holes, "vmm:off forbids"},
    {"", "page_size:16M", leave_holes, "share their pages with live tensors"},
    {"", "device_limit:64M", load_weights, "The limit of 64.00 MiB"},
    {"", "offload:auto", spill_all, "On the host: activations 8.00 MiB"},
    {"", "offload:auto,host_limit:4M", spill_all, "host_limit is 4.00 MiB"},
    {"", "overflow:1G,pinned_limit:8M", load_weights, "counts against pinned_limit"},
    {"pinned:8M", "overflow:1G", load_weights, "the driver refused to pin"},
    {"pinned:8M", "overflow:1G", load_weights, "a larger GPU. Ours is --rows."},
    {"", "ram:1G", load_weights, "\n  PAGEWEAVE_CONF=overflow:auto,host_limit:"},
    {"others:20M", "", load_weights, "Other processes hold 20.00 MiB"},
    {"others:100M,nvml:off", "", load_weights, "runtime and other processes 100.00 MiB"},
    {"devices:3,others:100M,nvml:off", "", load_weights, "MiB free, GPU 2 has 128.00 MiB free"},
    {"devices:2,others:100M", "", load_weights, "CUDA_VISIBLE_DEVICES=1"},
};

TEST_LOOP(the_error_names_what_ran_out, COUNT(failures)) {
    if (_i == COUNT(failures) - 1)
        setenv("CUDA_VISIBLE_DEVICES", "0,1", 1);
    simgpu_configure("memory:128M,data:sparse");
    start(failures[_i].card, failures[_i].options);
    said();
    OK(pageweave_set_cure(PAGEWEAVE_LARGE_BATCH, "Ours is --rows."));
    ck_assert_int_eq(pageweave_set_cure(PAGEWEAVE_CAUSES, ""), PAGEWEAVE_INVALID_ARGUMENT);
    failures[_i].run();
    CONTAINS(pageweave_last_error(), failures[_i].words);
}
END_TEST

static pageweave_job described;
static int errors_heard;

static void survey(int device, size_t size, pageweave_job *job) {
    (void)device, (void)size;
    *job = described;
    job->setting = job->setting ? job->setting : "backend:pageweave";
    job->can_page = 1;
}

static void hear(const char *error) { errors_heard += strstr(error, "On the GPU") != NULL; }

#define SURE "\nTo finish the job, with up to "
#define UNSURE "\nTo finish the job, provided that "
#define NONE "\nNo setting would finish this job"
#define EXACT "=backend:pageweave,offload:all,overflow:auto,host_limit:"
#define LEAN                                                                                       \
    "(lean changes rounding), set\n  "                                                             \
    "PYTORCH_CUDA_ALLOC_CONF=backend:pageweave,offload:all,lean:on,"
#define PAGING "offload:all,overflow:auto,host_limit:13G,"
#define KNOWN .is_foreseeable = 1

/* On a GPU of 1 GiB that activations fill, and a host that has 13 GiB for the job. */
static const struct {
    const char *card, *options;
    size_t request;
    pageweave_job job;
    const char *outlook, *words;
} remedies[] = {
    {"", "", 64 * MIB, {KNOWN, .layer = 3, .layers = 16}, SURE, EXACT "13G"},
    {"", "", 64 * MIB, {KNOWN, .layers = 400}, UNSURE, EXACT},
    {"", "", 64 * MIB, {KNOWN, .least_cache = 13 * GIB}, NONE, "or add RAM"},
    {"", "", 64 * MIB, {.is_loading = 1}, UNSURE, EXACT},
    {"", "", 64 * MIB, {KNOWN, .layers = 8, .batch = 2}, UNSURE, "Its batch size is 2"},
    {"", "", 64 * MIB, {KNOWN, .largest_cache = 12 * GIB}, UNSURE, EXACT},
    {"",
     "",
     64 * MIB,
     {KNOWN, .least_cache = 20 * GIB, .batch = 8},
     NONE,
     "Lower the batch size, which is 8"},
    {"",
     "",
     64 * MIB,
     {KNOWN, .least_cache = 20 * GIB, .batch = 1, .can_be_lean = 1},
     NONE,
     "Use shorter inputs, or add RAM."},
    {"", "", 64 * MIB, {KNOWN, .layers = 40, .can_be_lean = 1}, UNSURE, LEAN},
    {"",
     "",
     64 * MIB,
     {KNOWN, .state_to_come = 20 * GIB, .batch = 8, .can_be_lean = 1},
     NONE,
     "train fewer of its weights"},
    {"", "", 64 * MIB, {KNOWN, .largest_unlean = 64 * MIB, .can_be_lean = 1}, SURE, EXACT},
    {"", "", 64 * MIB, {KNOWN, .largest_unlean = 512 * MIB}, SURE, LEAN},
    {"pinned:0",
     "",
     2 * GIB,
     {KNOWN, .largest_unlean = 2 * GIB, .request = "logits"},
     SURE,
     "The request is for logits."},
    {"", "", 1200 * MIB, {KNOWN}, SURE, EXACT},
    {"", "pinned_limit:1G", 1200 * MIB, {KNOWN}, SURE, "pinned_limit:auto"},
    {"pinned:2G", "", 1200 * MIB, {KNOWN}, UNSURE, "and each operator fits the GPU"},
    {"pinned:2G", "", 1200 * MIB, {KNOWN, .can_be_lean = 1}, UNSURE, LEAN},
    {"pinned:1G",
     "",
     1200 * MIB,
     {KNOWN, .batch = 1},
     NONE,
     "job. Use shorter inputs, or a larger GPU."},
    {"",
     "",
     20 * GIB,
     {KNOWN},
     NONE,
     "in the 13.00 GiB of RAM that it can have. Use smaller tensors"},
    {"", "host_limit:100G", 20 * GIB, {KNOWN}, UNSURE, "provided that 100.00 GiB"},
    {"", "ram:2G", 64 * MIB, {KNOWN}, SURE, "host_limit:1664M"},
    {"", "offload:all,host_limit:13G", 64 * MIB, {KNOWN}, SURE, "=backend:pageweave,overflow:auto"},
    {"",
     "offload:all,host_limit:13G",
     64 * MIB,
     {KNOWN, .largest_unlean = 64 * MIB},
     SURE,
     "pageweave,lean:on,overflow:auto"},
    {"",
     "offload:all,overflow:auto,host_limit:32M",
     64 * MIB,
     {KNOWN},
     SURE,
     "=backend:pageweave,host_limit:13G"},
    {"",
     "offload:all,overflow:auto,pinned_limit:32M",
     64 * MIB,
     {KNOWN},
     SURE,
     "pinned_limit:auto"},
    {"pinned:32M", PAGING, 64 * MIB, {KNOWN}, NONE, "the driver refused to pin"},
    {"",
     "",
     64 * MIB,
     {.setting = "Backend=pageweave Offload=AUTO; verbose,headroom: 1 "
                 "M,roundup_power2_divisions:[32:256,>:1]"},
     UNSURE,
     "='Backend:pageweave,verbose,headroom:1 M,roundup_power2_divisions:[32:256,>:1],offload:all,"},
    {"",
     "",
     64 * MIB,
     {.setting = "backend:\"/a, b/$(it's).so\",report:'\"x\" y'"},
     UNSURE,
     "='backend:\"/a, b/$(it'\\''s).so\",report:'\\''\"x\" y'\\'',offload:all,"},
};

static void start_with_a_full_gpu(const char *card, const char *options) {
    pageweave_set_binding(&(pageweave_binding){.survey = survey, .failed = hear},
                          sizeof(pageweave_binding));
    OK(pageweave_configure("ram:16G,headroom:0", NULL, 0));
    simgpu_configure("memory:1G,data:sparse");
    start(card, options);
    said();
    for (int i = 0; i < 16; i++)
        OK(pageweave_allocate(&(void *){NULL}, 64 * MIB, 0, NULL, PAGEWEAVE_ACTIVATION));
}

TEST_LOOP(the_setting_follows_from_the_job, COUNT(remedies)) {
    described = remedies[_i].job;
    start_with_a_full_gpu(remedies[_i].card, remedies[_i].options);
    int64_t pinned = counter("pinned");
    const char *error = error_for(remedies[_i].request);
    CONTAINS(error, remedies[_i].outlook);
    CONTAINS(error, remedies[_i].words);
    ck_assert(described.batch > 1 || !strstr(error, "batch"));
    ck_assert_int_eq(errors_heard, 1);
    /* The trial of pinning is given back, but for a chunk of the pool. */
    ck_assert_int_le(counter("pinned"), pinned + 16 * MIB);
}
END_TEST

TEST(a_setting_too_long_to_repeat_is_added_to) {
    static char setting[2000] = "trace:";
    memset(setting + strlen(setting), 'x', 1900);
    described.setting = setting;
    start_with_a_full_gpu("", "");
    CONTAINS(error_for(MIB), "at the end of PYTORCH_CUDA_ALLOC_CONF: offload:all,overflow:auto");
}
END_TEST

TEST_LOOP(a_full_host_gets_more_while_there_is_more, 2) {
    start("memory:16M",
          _i ? "headroom:0,offload:all,ram:16M" : "headroom:0,offload:all,ram:16G,host_limit:10M");
    said();
    OK(open_pager());
    for (size_t i = 0; make_paged(&pageds[i], 4 * MIB, NULL) == PAGEWEAVE_OK; i++)
        OK(use_paged(&pageds[i], 1, NULL, 0));
    CONTAINS(pageweave_last_error(), "The host is full too");
    CONTAINS(pageweave_last_error(), _i ? NONE : "host_limit:13G");
}
END_TEST
