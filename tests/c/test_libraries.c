/* What is loaded at run time may be missing, old or odd: the driver, NVML, PyTorch and jemalloc. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "allocator/base/driver.h"
#include "bindings/c/neighbours.h"
#include "offload/host/arena.h"
#include "offload/host/jemalloc.h"
#include "tests/c/stand_ins.h"

static const char *const missing[][2] = {
    {"libcuda.so.1", "no NVIDIA driver"},
    {"cuEventQuery", "lacks cuEventQuery; version 470 or newer"},
};

TEST_LOOP(a_driver_that_is_missing_or_too_old_is_named, COUNT(missing)) {
    hide(missing[_i][0]);
    ck_assert_int_eq(pageweave_allocate(&(void *){NULL}, 1, 0, NULL, 0), PAGEWEAVE_DRIVER_ERROR);
    CONTAINS(pageweave_last_error(), missing[_i][1]);
}
END_TEST

TEST(a_driver_without_a_mapping_function_gives_plain_allocations) {
    hide("cuMemSetAccess");
    start("", "verbose");
    said();
    stamp(allocate(4 * MIB, NULL), 4 * MIB, 1, NULL);
    CONTAINS(said(), "no virtual memory management (the driver does not offer it)");
    CONTAINS(said(), "stitching off");
    ck_assert_int_eq(counter("cuMemCreate"), 0);
}
END_TEST

/* NVML */

typedef struct {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
} process_info;

static bool in_container;

static int succeed(void) { return 0; }

static int refuse(void) { return 1; }

static int find_card(const char *bus_id, void **card) {
    *card = &in_container;
    return !bus_id[0];
}

static int read_memory(void *card, unsigned long long *total_free_used) {
    total_free_used[1] = GIB;
    return card != &in_container;
}

/* No real pid is so large. The first size is NVML's "not available". */
static int list_processes(void *card, unsigned *count, process_info *processes) {
    for (unsigned i = 0; i < 6; i++)
        processes[i] = (process_info){.pid = 5000000 + i, .used = i ? i * MIB : ~0ULL};
    processes[6] = (process_info){.pid = (unsigned)getpid(), .used = GIB};
    *count = in_container ? 6 : 7;
    return card != &in_container;
}

static int name_process(unsigned pid, char *name, unsigned capacity) {
    const char *names[] = {"unsized", "fifth", "two\nlines", "", "plain", "/usr/bin/python"};
    snprintf(name, capacity, "%s", names[pid % 10]);
    return !name[0];
}

static symbol nvml[] = {
    SYMBOL("nvmlInit_v2", succeed),
    SYMBOL("nvmlDeviceGetHandleByPciBusId_v2", find_card),
    SYMBOL("nvmlDeviceGetMemoryInfo", read_memory),
    SYMBOL("nvmlDeviceGetComputeRunningProcesses_v2", list_processes),
    SYMBOL("nvmlSystemGetProcessName", name_process),
};

TEST_LOOP(the_four_largest_neighbours_are_named_and_all_are_counted, 2) {
    const char *named = "python (pid 5000005, 5.00 MiB), plain (pid 5000004, 4.00 MiB), "
                        "a process (pid 5000003, 3.00 MiB), two (pid 5000002, 2.00 MiB)";
    char text[256] = "";
    in_container = _i;
    stand_in("libnvidia-ml.so.1", nvml, COUNT(nvml));
    OK(pw_driver_open());
    ck_assert_uint_eq(pw_name_other_processes(0, &(pw_writer){text, sizeof text, 0}),
                      in_container ? PW_UNKNOWN_SHARE : 15 * MIB);
    ck_assert_mem_eq(text, named, strlen(named));
    ck_assert_str_eq(text + strlen(named), in_container ? ", which may include this process" : "");
    ck_assert_uint_eq(pw_free_on_gpu(0), GIB);
}
END_TEST

static int refuse_card(const char *bus_id, void **card) { return !find_card(bus_id, card); }

static int find_wrong_card(const char *bus_id, void **card) {
    *card = nvml;
    return !bus_id[0];
}

static const struct {
    const char *hidden, *failing;
    int replaced;
    symbol by;
} silences[] = {
    {.hidden = "libnvidia-ml.so.1"},
    {.hidden = "nvmlSystemGetProcessName"},
    {.failing = "cuDeviceGet"},
    {.failing = "cuDeviceGetPCIBusId"},
    {.replaced = 0, .by = SYMBOL("", refuse)},
    {.replaced = 1, .by = SYMBOL("", refuse_card)},
    {.replaced = 1, .by = SYMBOL("", find_wrong_card)},
};

TEST_LOOP(nothing_is_claimed_where_nvml_does_not_tell, COUNT(silences)) {
    char text[256] = "";
    start("others:1G", "");
    OK(pw_driver_open());
    if (silences[_i].hidden) {
        hide(silences[_i].hidden);
    } else if (silences[_i].failing) {
        simgpu_fail(silences[_i].failing, 1, true, CUDA_ERROR_UNKNOWN);
    } else {
        nvml[silences[_i].replaced].address = silences[_i].by.address;
        stand_in("libnvidia-ml.so.1", nvml, COUNT(nvml));
    }
    ck_assert_uint_eq(pw_name_other_processes(0, &(pw_writer){text, sizeof text, 0}),
                      PW_UNKNOWN_SHARE);
    ck_assert_str_eq(text, "");
    ck_assert_uint_eq(pw_free_on_gpu(0), 0);
}
END_TEST

/* PyTorch. Its exception is played by the end of a thread, which unwinds the stack too. */

typedef struct {
    const char *function, *file;
    uint32_t line;
} source_location;

static struct error {
    void **methods;
    const char *function;
    char message[512];
    void *type, *destructor;
} thrown;

static int live_strings;

static void make_string(const char **string, const char *text, const void *allocator) {
    *string = text;
    live_strings += allocator != NULL;
}

static void destroy_string(const char **string) { live_strings -= *string != NULL; }

static void make_error(struct error *error, source_location place, const char **string) {
    static void *methods[] = {&live_strings};
    *error = (struct error){.methods = methods, .function = place.function};
    snprintf(error->message, sizeof error->message, "%s", *string);
}

static void *allocate_exception(size_t size) { return size >= sizeof thrown ? &thrown : NULL; }

static void throw_exception(struct error *error, void *type, void *destructor) {
    error->type = type;
    error->destructor = destructor;
    pthread_exit(error);
}

#define NEW_STRING "St7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
enum { NEEDED_SYMBOLS = 6, TORCH_SYMBOLS };

/* Only the addresses of the two types matter. */
#define TORCH(error, string, destructor)                                                           \
    {                                                                                              \
        SYMBOL("_ZN3c105ErrorC1ENS_14SourceLocationE" error, make_error),                          \
            SYMBOL(string, make_string), SYMBOL(destructor, destroy_string),                       \
            SYMBOL("__cxa_allocate_exception", allocate_exception),                                \
            SYMBOL("__cxa_throw", throw_exception), SYMBOL("_ZTIN3c105ErrorE", succeed),           \
            SYMBOL("_ZTIN3c1016OutOfMemoryErrorE", refuse)                                         \
    }

static symbol torches[][TORCH_SYMBOLS] = {
    TORCH("N" NEW_STRING "E", "_ZN" NEW_STRING "C1EPKcRKS3_", "_ZN" NEW_STRING "D1Ev"),
    TORCH("Ss", "_ZNSsC1EPKcRKSaIcE", "_ZNSsD1Ev"),
};

static void *ask_too_much(void *device) { return pageweave_malloc(GIB, *(int *)device, NULL); }

TEST_LOOP(pytorch_is_thrown_its_own_error, 2 * COUNT(torches)) {
    int device = _i % 2;
    pthread_t thread;
    void *result = NULL;
    start("memory:64M,data:sparse", "");
    stand_in("libc10_cuda.so", torches[_i / 2], TORCH_SYMBOLS);
    pretend_caller(_i / 2 ? "/lib/libc10_cuda.so" : "/lib/libtorch_python.so");
    ck_assert_int_eq(pthread_create(&thread, NULL, ask_too_much, &device), 0);
    pthread_join(thread, &result);
    ck_assert_ptr_eq(result, &thrown);
    ck_assert_uint_eq((uintptr_t)thrown.type, (uintptr_t)(device ? succeed : refuse));
    ck_assert_ptr_eq(thrown.destructor, thrown.methods[0]);
    ck_assert_str_eq(thrown.function, "pageweave_malloc");
    CONTAINS(thrown.message, device ? "there is no GPU 1" : "CUDA out of memory");
    ck_assert_int_eq(live_strings, 0);
}
END_TEST

static void ask_a_missing_card(void *unused) {
    start("", "");
    ck_assert_ptr_eq(ask_too_much(&(int){1}), unused);
}

TEST_LOOP(pytorch_is_never_given_null_even_if_nothing_can_be_thrown, NEEDED_SYMBOLS + 1) {
    said();
    pretend_caller("/lib/libtorch_cuda.so");
    if (_i < NEEDED_SYMBOLS) {
        torches[1][_i].address = NULL;
        stand_in("libc10_cuda.so", torches[1], TORCH_SYMBOLS);
    }
    ck_assert(aborts(ask_a_missing_card, NULL));
    CONTAINS(said(), "there is no GPU 1");
}
END_TEST

/* PyTorch reports the stream, or has been given no way to. */
TEST_LOOP(what_pytorch_frees_is_not_reused_under_another_stream, 2) {
    start("", "");
    pretend_caller("/lib/libtorch_cuda.so");
    CUstream side = new_stream();
    for (int round = 0; round < 2; round++) {
        void *block = pageweave_malloc(MIB, 0, NULL);
        launch(block, MIB, true, NULL);
        order(NULL, side);
        launch(block, MIB, false, side);
        if (_i) {
            pageweave_get_stream_recorder()(block, side);
            pageweave_get_stream_recorder()(&round, side);
        }
        int64_t before = counter("cuCtxSynchronize");
        pageweave_free(block, MIB, 0, NULL);
        pageweave_free(NULL, 0, 0, NULL);
        ck_assert_int_eq(counter("cuCtxSynchronize") - before, !_i);
    }
}
END_TEST

TEST(what_pytorch_frees_is_kept_if_the_gpu_cannot_be_waited_for) {
    start("", "");
    pretend_caller("/lib/libtorch_cuda.so");
    void *block = pageweave_malloc(MIB, 0, NULL);
    simgpu_fail("cuCtxSynchronize", 1, false, CUDA_ERROR_UNKNOWN);
    pageweave_free(block, MIB, 0, NULL);
    pageweave_free(block, MIB, 99, NULL);
    ck_assert_int_eq(device_stats().blocks->current, 1);
    pageweave_free(block, MIB, 0, NULL);
    ck_assert_int_eq(device_stats().blocks->current, 0);
}
END_TEST

static const char *const other_callers[] = {NULL, "program", "/libtorch/libmine.so"};

TEST_LOOP(any_other_caller_is_given_null, COUNT(other_callers)) {
    said();
    pretend_caller(other_callers[_i]);
    stand_in("libc10_cuda.so", torches[0], TORCH_SYMBOLS);
    ck_assert(!aborts(ask_a_missing_card, NULL));
    CONTAINS(said(), "there is no GPU 1");
}
END_TEST

/* jemalloc */

static pw_extent_hooks *hooks;
static int commands, refused_command;

static int control(const char *name, void *old, size_t *old_size, void *given, size_t size) {
    if (strstr(name, "arenas_create_ext")) {
        memcpy(&hooks, given, pw_min(size, sizeof(void *)));
        memset(old, 0, *old_size);
    }
    return ++commands == refused_command;
}

static void *take_extent(void *wanted, size_t size, size_t alignment, bool zeroed) {
    return hooks->alloc(hooks, wanted, size, alignment, &zeroed, &(bool){false}, 0);
}

static void *allocate_extent(size_t size, int flags) {
    (void)flags;
    REQUIRE(!take_extent(&hooks, size, 512, false), "a fixed address was served");
    REQUIRE(!take_extent(NULL, size, 512, true), "zeroed memory was promised");
    REQUIRE(!take_extent(NULL, 2 * size, 512, false), "more than the block needs was given");
    REQUIRE(!take_extent(NULL, size, PW_LARGEST_REQUEST, false), "the alignment was ignored");
    return take_extent(NULL, size, 512, false);
}

static size_t round_size(size_t size, int flags) { return flags ? size : 0; }

static const symbol jemalloc[] = {
    SYMBOL("mallctl", control),
    SYMBOL("mallocx", allocate_extent),
    SYMBOL("nallocx", round_size),
    SYMBOL("dallocx", abort),
};

static const struct {
    const char *conda, *library;
    int symbols, refused_command;
    const char *refusal;
} installations[] = {
    {NULL, "libjemalloc.so.2", 4, 0, NULL},
    {"/absent", "libjemalloc.so.2", 4, 0, NULL},
    {"/absent", "/absent/lib/libjemalloc.so.2", 4, 0, NULL},
    {NULL, "/absent/lib/libjemalloc.so.2", 4, 0, "cannot open shared object"},
    {NULL, "libjemalloc.so.2", 3, 0, "undefined symbol"},
    {NULL, "libjemalloc.so.2", 4, 1, "older than 5.3"},
    {NULL, "libjemalloc.so.2", 4, 2, "older than 5.3"},
    {NULL, "libjemalloc.so.2", 4, 3, "older than 5.3"},
    {NULL, "libjemalloc.so.2", 4, 4, "older than 5.3"},
};

static pageweave_status open_arena(int row) {
    hide("mallctl");
    hide("libjemalloc.so.2");
    unsetenv("CONDA_PREFIX");
    if (installations[row].conda)
        setenv("CONDA_PREFIX", installations[row].conda, 1);
    stand_in(installations[row].library, jemalloc, installations[row].symbols);
    refused_command = installations[row].refused_command;
    pw_lock(&pw_host_lock);
    pageweave_status status = pw_arena_open();
    pw_unlock(&pw_host_lock);
    return status;
}

TEST_LOOP(jemalloc_is_found_or_the_cure_is_named, COUNT(installations)) {
    const char *refusal = installations[_i].refusal;
    ck_assert_int_eq(open_arena(_i), refusal ? PAGEWEAVE_INVALID_ARGUMENT : PAGEWEAVE_OK);
    if (refusal) {
        CONTAINS(pageweave_last_error(), refusal);
        CONTAINS(pageweave_last_error(), "apt install libjemalloc2");
    }
}
END_TEST

static size_t taken_from_chunks(void) {
    size_t taken = 0;
    OK(pw_chunks_validate(&taken));
    return taken;
}

static void run_out_of_records(void) {
    while (pw_chunks.ranges.count)
        free(pw_free_list_take(&pw_chunks.ranges));
    fail_host(1, true);
}

TEST(an_extent_may_come_back_in_parts_and_while_malloc_fails) {
    const size_t part = 256 * KIB;
    OK(open_arena(0));
    pw_lock(&pw_host_lock);
    OK(pw_chunks_add(PW_PAGEABLE, 8 * part, 4 * part));
    run_out_of_records();
    REQUIRE(!pw_arena_take(PW_PAGEABLE, 4 * part), "an extent was carved without records");
    fail_host(0, false);
    char *extent = (char *)pw_arena_take(PW_PAGEABLE, 4 * part);
    ck_assert_uint_eq(taken_from_chunks(), 4 * part);

    ck_assert(!hooks->dalloc(hooks, extent + part, part, true, 0));
    ck_assert_uint_eq(taken_from_chunks(), 3 * part);
    run_out_of_records();
    REQUIRE(!hooks->dalloc(hooks, extent + 2 * part, 2 * part, true, 0) &&
                !hooks->dalloc(hooks, extent, part, true, 0),
            "an extent was refused");
    pw_arena_purge(PW_PAGEABLE);
    fail_host(0, false);
    ck_assert_uint_eq(taken_from_chunks(), 3 * part);
    pw_arena_purge(PW_PAGEABLE);
    ck_assert_uint_eq(taken_from_chunks(), 0);
    pw_unlock(&pw_host_lock);
}
END_TEST
