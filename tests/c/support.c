#include "tests/c/support.h"

#include <dlfcn.h>
#include <ftw.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

enum { STAMP_STEP = 1 << 20, MAX_TESTS = 512 };

static _Thread_local int current_device;
static bool hazard_expected;
static char scratch_root[PATH_MAX];

void use_device(int device) {
    CUcontext context = NULL;
    DRIVER(cuDevicePrimaryCtxRetain(&context, device));
    DRIVER(cuCtxSetCurrent(context));
    current_device = device;
}

/* The suite runs on the jemalloc pool when it is started with jemalloc preloaded. */
static bool has_jemalloc(void) { return dlsym(RTLD_DEFAULT, "mallctl"); }

void start(const char *card, const char *options) {
    simgpu_configure("context:0");
    simgpu_configure(card);
    OK(pageweave_configure(has_jemalloc() ? "host_pool:jemalloc" : "", NULL, 0));
    OK(pageweave_configure(options, NULL, 0));
    DRIVER(cuInit(0));
    use_device(0);
}

CUstream new_stream(void) {
    CUstream stream = NULL;
    DRIVER(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

void order(CUstream earlier, CUstream later) {
    CUevent event = NULL;
    DRIVER(cuEventCreate(&event, 0));
    DRIVER(cuEventRecord(event, earlier));
    DRIVER(cuStreamWaitEvent(later, event, 0));
    DRIVER(cuEventDestroy(event));
}

void expect_hazard(const char *part) {
    CONTAINS(simgpu_hazard(), part);
    hazard_expected = true;
}

int64_t counter(const char *name) { return simgpu_counter(name, 0); }

pageweave_device_stats device_stats(void) {
    pageweave_device_stats stats;
    pageweave_get_device_stats(0, &stats, sizeof stats);
    return stats;
}

pageweave_host_stats host_stats(void) {
    pageweave_host_stats stats;
    pageweave_get_host_stats(&stats, sizeof stats);
    return stats;
}

pageweave_shortage shortage(void) {
    pageweave_shortage facts;
    OK(pageweave_get_shortage(&facts, sizeof facts));
    return facts;
}

void *allocate(size_t size, CUstream stream) {
    void *block = NULL;
    OK(pageweave_allocate(&block, size, 0, stream, PAGEWEAVE_PERMANENT_STREAM));
    return block;
}

void *allocate_host(size_t size) {
    void *block = NULL;
    OK(pageweave_host_allocate(&block, size));
    return block;
}

int device_in_use(void) { return current_device; }

void launch(const void *block, size_t size, bool writes, CUstream stream) {
    simgpu_access access = {(uintptr_t)block, size, writes};
    if (simgpu_kernel(writes ? "stamp" : "check", current_device, stream, &access, 1) !=
        CUDA_SUCCESS)
        ck_abort_msg("%s", simgpu_hazard());
}

/* The last mark ends with the block, and overlaps no other. */
static size_t next_mark(size_t at, size_t size) {
    size_t last = size - sizeof(uint64_t), next = at + STAMP_STEP;
    return next + sizeof(uint64_t) <= last ? next : at + sizeof(uint64_t) <= last ? last : size;
}

void stamp(void *block, size_t size, uint64_t mark, CUstream stream) {
    launch(block, size, true, stream);
    for (size_t at = 0; at + sizeof mark <= size; at = next_mark(at, size))
        memcpy((char *)block + at, &(uint64_t){mark + at}, sizeof mark);
}

void check_stamp(const void *block, size_t size, uint64_t mark, CUstream stream) {
    launch(block, size, false, stream);
    for (size_t at = 0; at + sizeof mark <= size; at = next_mark(at, size))
        REQUIRE(!memcmp((const char *)block + at, &(uint64_t){mark + at}, sizeof mark),
                "byte %zu of a block of %zu has lost its mark", at, size);
}

const char *said(void) {
    static int file = -1;
    static char text[8192];
    if (file < 0) {
        file = memfd_create("said", 0);
        dup2(file, STDERR_FILENO);
    }
    ssize_t length = pread(file, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

bool eventually(bool (*condition)(void)) {
    for (int i = 0; i < 2000 && !condition(); i++)
        usleep(10000);
    return condition();
}

size_t draw(uint64_t *seed, size_t bound) {
    *seed = *seed * 6364136223846793005ULL + 1442695040888963407ULL;
    return (size_t)(*seed >> 24) % bound;
}

_Noreturn void leave_child(int status) {
#ifdef COVERAGE
    extern void __gcov_dump(void);
    __gcov_dump();
#endif
    _exit(status);
}

int in_child(void (*body)(void *), void *argument) {
    int status = 0;
    pid_t child = check_fork();
    if (!child) {
        body(argument);
        leave_child(0);
    }
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    return status;
}

/* The runner owns the folder that holds all the others, because a test that fails, or a child that
 * it forks, ends without tidying up. The disk tier refuses a folder that is in RAM. */
static bool make_scratch_root(void) {
    struct statfs system;
    const char *chosen = getenv("TMPDIR"), *usual = chosen && chosen[0] == '/' ? chosen : "/tmp";
    bool is_in_ram = statfs(usual, &system) || system.f_type == TMPFS_MAGIC;
    snprintf(scratch_root, sizeof scratch_root, "%s/pageweave-test-XXXXXX",
             is_in_ram ? "/var/tmp" : usual);
    /* One test becomes another user, who must be able to pass through. */
    if (mkdtemp(scratch_root) && !chmod(scratch_root, 0711))
        return true;
    perror(scratch_root);
    return false;
}

const char *enter_scratch_folder(void) {
    static char folder[PATH_MAX];
    char name[] = "XXXXXX";
    ck_assert(!chdir(scratch_root) && mkdtemp(name) && !chdir(name));
    return getcwd(folder, sizeof folder);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static bool remove_scratch_root(void) {
    if (!nftw(scratch_root, remove_entry, 8, FTW_DEPTH | FTW_PHYS))
        return true;
    perror(scratch_root);
    return false;
}

static void after_each(void) {
    simgpu_fail(NULL, 0, false, 0);
    fail_host(0, false);
    if (!hazard_expected)
        ck_assert_str_eq(simgpu_hazard(), "");
    OK(pageweave_validate());
    if (host_stats().blocks.added)
        ck_assert_int_eq(host_stats().jemalloc, has_jemalloc());
}

static struct {
    const char *file;
    const TTest *test;
    int runs;
} tests[MAX_TESTS];
static size_t test_count;

void add_test(const char *file, const TTest *test, int runs) {
    if (test_count == MAX_TESTS)
        abort();
    tests[test_count].file = strrchr(file, '/') + 1;
    tests[test_count].test = test;
    tests[test_count++].runs = runs;
}

/* For CK_INCLUDE_TAGS and CK_EXCLUDE_TAGS. */
static const char *tag_of(const char *file) {
    return strncmp(file, "test_faults", 11) ? "" : "sweep";
}

/* CK_RUN_CASE=test_heap.c runs one file. */
int main(void) {
    unsetenv("SIMGPU");
    unsetenv("PAGEWEAVE_CONF");
    Suite *suite = suite_create("pageweave");
    TCase *group = NULL;
    for (size_t i = 0; i < test_count; i++) {
        if (!i || strcmp(tests[i].file, tests[i - 1].file) != 0) {
            group = tcase_create(tests[i].file);
            tcase_set_tags(group, tag_of(tests[i].file));
            tcase_set_timeout(group, 600);
            tcase_add_checked_fixture(group, NULL, after_each);
            suite_add_tcase(suite, group);
        }
        tcase_add_loop_test(group, tests[i].test, 0, tests[i].runs);
    }
    SRunner *runner = srunner_create(suite);
    if (!make_scratch_root())
        return 1;
    srunner_run_all(runner, CK_ENV);
    bool passed =
        remove_scratch_root() && srunner_ntests_run(runner) && !srunner_ntests_failed(runner);
    srunner_free(runner);
    return !passed;
}

void make_checkerboard(void *kept[8]) {
    void *freed[8];
    for (size_t i = 0; i < 8; i++) {
        freed[i] = allocate(16 * MIB, NULL);
        kept[i] = allocate(16 * MIB, NULL);
        stamp(kept[i], 16 * MIB, i, NULL);
    }
    for (size_t i = 0; i < 8; i++)
        OK(pageweave_release(freed[i]));
}
