/* Each test runs in a process of its own, on a fresh simulated GPU. */
#pragma once

#include <check.h>
#include <cuda.h>
#include <string.h>

#include "allocator/base/units.h"
#include "bench/simgpu/driver/simgpu.h"
#include "pageweave.h"

#define KIB PW_KIB
#define MIB PW_MIB
#define GIB PW_GIB
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Defines a test that runs `runs` times, with _i counting from 0, and adds it to the suite. */
#define TEST_LOOP(name, runs)                                                                      \
    static const TTest *name;                                                                      \
    __attribute__((constructor)) static void add_##name(void) { add_test(__FILE__, name, runs); }  \
    START_TEST(name)
#define TEST(name) TEST_LOOP(name, 1)

void add_test(const char *file, const TTest *test, int runs);

/* Not Check's assertions, which write to a file each time they pass. */
#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition))                                                                          \
            ck_abort_msg(__VA_ARGS__);                                                             \
    } while (0)
#define OK(call) REQUIRE((call) == PAGEWEAVE_OK, "%s: %s", #call, pageweave_last_error())
#define DRIVER(call) REQUIRE((call) == CUDA_SUCCESS, "%s failed: %s", #call, simgpu_hazard())
#define CONTAINS(text, part) ck_assert_msg(strstr(text, part), "'%s' lacks '%s'", text, part)

/* Sets up a card whose context takes no memory, and makes its context current. */
void start(const char *card, const char *options);
void use_device(int device);
int device_in_use(void);
CUstream new_stream(void);

/* Makes the later stream wait for all that the earlier has been given. */
void order(CUstream earlier, CUstream later);

/* The first hazard is expected to contain `part`. Any other hazard fails the test at its end. */
void expect_hazard(const char *part);

int64_t counter(const char *name);
pageweave_device_stats device_stats(void);
pageweave_host_stats host_stats(void);
pageweave_shortage shortage(void);

void *allocate(size_t size, CUstream stream);
void *allocate_host(size_t size);

/* Fills 256 MiB with blocks of 16 MiB, stamped with their numbers, and frees every other one. */
void make_checkerboard(void *kept[8]);

/* Announces a kernel on the current device, whose work the caller then does. */
void launch(const void *block, size_t size, bool writes, CUstream stream);

/* Kernels on the current device that write, and check, a mark in each MiB of a block, and at its
 * end. */
void stamp(void *block, size_t size, uint64_t mark, CUstream stream);
void check_stamp(const void *block, size_t size, uint64_t mark, CUstream stream);

/* What the library has written to standard error since the first call. */
const char *said(void);

/* Waits for another thread to make it true, and gives up after 20 s. */
bool eventually(bool (*condition)(void));

/* A number below `bound`, from a generator that a seed replays. */
size_t draw(uint64_t *seed, size_t bound);

/* Makes the library's nth call from now to malloc, calloc, realloc or pthread_create fail; if
 * `lasting`, all later ones too. An nth of 0 turns faults off. */
void fail_host(unsigned nth, bool lasting);
bool host_fault_fired(void);

/* Ends a child at once, keeping its count of the branches taken. */
_Noreturn void leave_child(int status);

/* Runs `body` in a child, and returns its wait status. */
int in_child(void (*body)(void *), void *argument);

/* Moves to a new folder on a real disk, so that the option `disk:.` works. The folder is removed
 * when the run ends. Returns its absolute path. */
const char *enter_scratch_folder(void);
