/* The disk tier's file, on a real disk unless a test says data:sparse. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "offload/host/checksum.h"
#include "offload/host/disk.h"
#include "offload/host/disk_space.h"
#include "tests/c/disk_faults.h"
#include "tests/c/disk_spaces.h"

static pageweave_offload_stats disk_stats(void) {
    pageweave_offload_stats stats = {0};
    pw_disk_stats(&stats);
    return stats;
}

static void expect_refusal(size_t size, pageweave_refusal refusal, const char *words) {
    pw_disk_space *space = NULL;
    ck_assert_int_eq(pw_disk_take(size, &space), PAGEWEAVE_OUT_OF_HOST_MEMORY);
    ck_assert_ptr_null(space);
    CONTAINS(pageweave_last_error(), words);
    CONTAINS(pageweave_last_error(), disk_folder);
    ck_assert_int_eq(pw_disk_refusal(), refusal);
    OK(pw_disk_validate());
}

static int names_in_folder(void) {
    int count = 0;
    DIR *listing = opendir(disk_folder);
    while (readdir(listing))
        count++;
    closedir(listing);
    return count - 2;
}

TEST(the_disk_is_off_until_a_folder_is_named) {
    start("", "");
    OK(pw_disk_open());
    pw_disk_space *space = NULL;
    ck_assert(!pw_disk_is_on());
    ck_assert_int_eq(pw_disk_take(1, &space), PAGEWEAVE_OUT_OF_HOST_MEMORY);
    ck_assert_int_eq(pw_disk_refusal(), PAGEWEAVE_TURNED_OFF);
    ck_assert_int_eq(disk_stats().disk_limit, 0);
    pw_disk_give(NULL);
    pw_disk_trim();
    OK(pw_disk_validate());
}
END_TEST

TEST(opening_fails_on_a_bad_variable) {
    setenv("PAGEWEAVE_CONF", "disk:on", 1);
    ck_assert_int_eq(pw_disk_open(), PAGEWEAVE_INVALID_ARGUMENT);
}
END_TEST

static const size_t sizes[] = {0, 1, 4096, BLOCK - 1, BLOCK, BLOCK + 1, MIB, 3 * MIB + 12345};

TEST_LOOP(any_size_comes_back_from_unaligned_memory, COUNT(sizes)) {
    open_disk("", "");
    size_t size = sizes[_i];
    char *source = random_bytes(size + 1, 1), *target = calloc(1, size + 4);
    pw_disk_space *space = take_space(size);
    OK(pw_disk_write(space, 0, source + 1, size));
    OK(pw_disk_read(space, 0, target + 3, size));
    ck_assert(!memcmp(source + 1, target + 3, size) && !target[2] && !target[size + 3]);
    ck_assert_int_eq(disk_stats().disk_bytes.current, size);
    ck_assert_int_eq(disk_stats().bytes_to_disk, pw_round_up(size, 4096));
    ck_assert_int_eq(disk_stats().bytes_from_disk, pw_round_up(size, 4096));
    pw_disk_give(space);
    ck_assert_int_eq(disk_stats().disk_bytes.current, 0);
    free(source);
    free(target);
}
END_TEST

TEST(any_bytes_can_be_read_from_a_space_in_pieces) {
    enum { SMALL = 32 };
    open_disk("", "disk_limit:6M");
    pw_disk_space *small[SMALL];
    for (int i = 0; i < SMALL; i++)
        small[i] = take_filled(3 * BLOCK, i);
    for (int i = 0; i < SMALL; i += 2)
        pw_disk_give(small[i]);
    size_t size = 3 * MIB - 100;
    pw_disk_space *space = take_filled(size, 99);
    char *expected = random_bytes(size, 99), *found = malloc(size);
    uint64_t seed = 1;
    for (int round = 0; round < 60; round++) {
        size_t offset = draw(&seed, size);
        size_t length = draw(&seed, pw_min(size - offset, round % 2 ? 500 : size)) + 1;
        OK(pw_disk_read(space, offset, found, length));
        REQUIRE(!memcmp(found, expected + offset, length), "%zu bytes at %zu", length, offset);
    }
    for (int i = 1; i < SMALL; i += 2)
        check_space(small[i], 3 * BLOCK, i);
    ck_assert_uint_le(file_status().st_size, 6 * MIB);
    free(expected);
    free(found);
}
END_TEST

TEST(the_whole_limit_stays_usable_whatever_came_before) {
    enum { SLOTS = 24 };
    open_disk("", "disk_limit:4M");
    struct {
        pw_disk_space *space;
        size_t size;
        int seed;
    } slots[SLOTS] = {0};
    uint64_t seed = 5;
    size_t used = 0;
    for (int round = 0; round < 400; round++) {
        size_t i = draw(&seed, SLOTS), size = 1 + draw(&seed, 12 * BLOCK);
        if (slots[i].space) {
            check_space(slots[i].space, slots[i].size, slots[i].seed);
            pw_disk_give(slots[i].space);
            slots[i].space = NULL;
            used -= pw_round_up(slots[i].size, BLOCK);
        } else if (used + size > 4 * MIB) {
            expect_refusal(size, PAGEWEAVE_OVER_BUDGET, "over disk_limit (");
        } else {
            slots[i].space = take_filled(slots[i].size = size, slots[i].seed = round);
            used += pw_round_up(size, BLOCK);
            ck_assert_int_eq(pw_disk_refusal(), PAGEWEAVE_NOT_REFUSED);
        }
        if (round % 16 == 0)
            pw_disk_trim();
    }
    for (int i = 0; i < SLOTS; i++)
        pw_disk_give(slots[i].space);
    take_space(4 * MIB);
    expect_refusal(SIZE_MAX, PAGEWEAVE_OVER_BUDGET, "disk_limit is 4.00 MiB");
    ck_assert_uint_eq(file_status().st_size, 4 * MIB);
}
END_TEST

TEST(space_is_reserved_when_taken_and_trimming_gives_it_back) {
    open_disk("", "");
    pw_disk_space *first = take_space(100 * MIB), *kept = take_filled(MIB, 1);
    ck_assert_uint_ge(bytes_on_disk(), 101 * MIB);
    pw_disk_give(first);
    simgpu_configure("disk_fault:no_fallocate/1");
    pw_disk_trim();
    ck_assert_uint_ge(bytes_on_disk(), 101 * MIB);
    pw_disk_trim();
    ck_assert_uint_le(bytes_on_disk(), MIB + SLACK);
    check_space(kept, MIB, 1);
    pw_disk_give(kept);
    pw_disk_trim();
    ck_assert_uint_le(bytes_on_disk(), SLACK);
    OK(pw_disk_validate());
}
END_TEST

TEST(the_default_limit_leaves_a_tenth_free) {
    open_disk("disk:100M", "");
    ck_assert_int_eq(disk_stats().disk_limit, 90 * MIB);
    take_space(90 * MIB);
    expect_refusal(1, PAGEWEAVE_OVER_BUDGET, "leaves a tenth");
}
END_TEST

TEST(the_tenth_stays_free_when_something_else_fills_the_disk) {
    open_disk("disk:100M", "");
    simgpu_configure("disk:30M");
    expect_refusal(21 * MIB, PAGEWEAVE_DISK_FULL, "full but for the tenth");
    ck_assert_int_eq(counter("disk_reserved"), 0);
    take_space(MIB);
    ck_assert_int_eq(counter("disk_reserved"), 20 * MIB);
    simgpu_configure("disk:100M");
    take_space(89 * MIB);
}
END_TEST

TEST(a_limit_that_the_user_chose_may_fill_the_disk) {
    open_disk("disk:10M", "disk_limit:1G");
    take_space(10 * MIB);
    expect_refusal(1, PAGEWEAVE_DISK_FULL, "the file system is full (");
}
END_TEST

/* Returns the old one. */
static rlim_t set_limit(int resource, rlim_t size) {
    struct rlimit old;
    getrlimit(resource, &old);
    REQUIRE(!setrlimit(resource, &(struct rlimit){size, old.rlim_max}), "a limit cannot be set");
    return old.rlim_cur;
}

TEST(a_limit_on_file_sizes_gives_an_error_and_no_signal) {
    open_disk("", "");
    set_limit(RLIMIT_FSIZE, 8 * MIB + 100);
    pw_disk_space *space = take_space(8 * MIB);
    expect_refusal(1, PAGEWEAVE_DISK_FULL, "ulimit -f");
    set_limit(RLIMIT_FSIZE, 4 * MIB);
    static char block[BLOCK];
    ck_assert_int_eq(pw_disk_write(space, 6 * MIB, block, BLOCK), PAGEWEAVE_DISK_ERROR);
    CONTAINS(pageweave_last_error(), "ulimit -f");
}
END_TEST

TEST_LOOP(the_file_has_no_name_and_only_its_owner_can_read_it, 2) {
    umask(0);
    lack_open_flag(_i ? O_TMPFILE : 0);
    open_disk("", "");
    int file = disk_descriptor();
    OK(pw_disk_open());
    check_space(take_filled(MIB, 1), MIB, 1);
    ck_assert_int_eq(names_in_folder(), 0);
    ck_assert_int_eq(file_status().st_nlink, 0);
    ck_assert_int_eq(file_status().st_mode & 07777, 0600);
    ck_assert(fcntl(file, F_GETFD) & FD_CLOEXEC);
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    ck_assert_int_ne(linkat(AT_FDCWD, link, AT_FDCWD, "named", AT_SYMLINK_FOLLOW), 0);
}
END_TEST

TEST(the_page_cache_is_not_filled) {
    enum { SIZE = 8 * MIB, PAGES = SIZE / 4096 };
    open_disk("", "");
    check_space(take_filled(SIZE, 1), SIZE, 1);
    void *mapped = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, disk_descriptor(), 0);
    static unsigned char cached[PAGES];
    ck_assert_int_eq(mincore(mapped, SIZE, cached), 0);
    for (int page = 0; page < PAGES; page++)
        REQUIRE(!(cached[page] & 1), "page %d is cached", page);
}
END_TEST

static void fill_and_be_killed(void *unused) {
    (void)unused;
    OK(pw_disk_open());
    take_filled(MIB, 1);
    raise(SIGKILL);
}

TEST(nothing_is_left_after_a_kill) {
    disk_folder = enter_scratch_folder();
    OK(pageweave_configure("disk:.", NULL, 0));
    int status = in_child(fill_and_be_killed, NULL);
    ck_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    ck_assert_int_eq(names_in_folder(), 0);
    ck_assert_int_eq(disk_descriptor(), -1);
}
END_TEST

static void be_a_worker(void *space) {
    ck_assert_int_eq(disk_descriptor(), -1);
    ck_assert(!pw_disk_is_on());
    pw_disk_give(space);
    pw_disk_trim();
    ck_assert_int_eq(pw_disk_open(), PAGEWEAVE_DISK_ERROR);
    CONTAINS(pageweave_last_error(), "forked child");
}

TEST(a_forked_child_neither_keeps_the_file_nor_harms_it) {
    open_disk("", "");
    pw_disk_space *space = take_filled(MIB, 1);
    ck_assert_int_eq(in_child(be_a_worker, space), 0);
    check_space(space, MIB, 1);
}
END_TEST

TEST(a_folder_that_has_gone_since_it_was_named_is_refused_at_opening) {
    enter_scratch_folder();
    mkdir("gone", 0700);
    OK(pageweave_configure("disk:gone", NULL, 0));
    rmdir("gone");
    ck_assert_int_eq(pw_disk_open(), PAGEWEAVE_DISK_ERROR);
    CONTAINS(pageweave_last_error(), "/gone' does not exist");
    ck_assert(!pw_disk_is_on());
    mkdir("gone", 0700);
    OK(pw_disk_open());
    ck_assert(pw_disk_is_on());
    rmdir("gone");
}
END_TEST

static pageweave_status round_trip(const char *source, char *target, size_t size) {
    pw_disk_space *space = NULL;
    pageweave_status status = pw_disk_take(size, &space);
    if (status == PAGEWEAVE_OK)
        status = pw_disk_write(space, 0, source, size);
    if (status == PAGEWEAVE_OK)
        status = pw_disk_read(space, 0, target, size);
    pw_disk_give(space);
    pw_disk_trim();
    return status;
}

TEST_LOOP(each_fault_gives_its_error_and_no_wrong_byte, 4 * DISK_FAULT_KINDS) {
    disk_fault kind = _i / 4;
    open_disk(_i & 2 ? "data:sparse" : "", "");
    size_t size = _i & 2 ? 200 * KIB : 2 * MIB + 100;
    char *source = random_bytes(size, 1), *target = malloc(size);
    unsigned nth = 1;
    for (;; nth++) {
        memcpy(target, source, size);
        fail_disk(kind, nth, _i & 1);
        pageweave_status status = round_trip(source, target, size);
        ck_assert(!memcmp(source, target, size));
        OK(pw_disk_validate());
        if (!disk_fault_fired()) {
            OK(status);
            break;
        }
        ck_assert_int_eq(status, kind == DISK_FULL_AT_RESERVATION ? PAGEWEAVE_OUT_OF_HOST_MEMORY
                                                                  : PAGEWEAVE_DISK_ERROR);
        CONTAINS(pageweave_last_error(), disk_fault_words(kind));
        CONTAINS(pageweave_last_error(), disk_folder);
        ck_assert_uint_le(strlen(pageweave_last_error()), 255);
        ck_assert_int_eq(round_trip(source, target, size) != PAGEWEAVE_OK, _i & 1);
    }
    ck_assert_uint_gt(nth, 1);
    free(source);
    free(target);
}
END_TEST

static const char *const hiccups[] = {"disk_fault:interrupted/1", "disk_fault:interrupted/2",
                                      "disk_fault:interrupted/3", "disk_fault:partial"};

TEST_LOOP(interrupted_and_partial_transfers_go_on, 2 * COUNT(hiccups)) {
    open_disk(_i % 2 ? "data:sparse" : "", "");
    simgpu_configure(hiccups[_i / 2]);
    check_space(take_filled(200 * KIB, 1), 200 * KIB, 1);
    ck_assert(disk_fault_fired());
}
END_TEST

enum { FLIPPED, ZEROED, STALE, MISPLACED, CUT_OFF, DAMAGES };

TEST_LOOP(real_damage_to_the_file_is_found, DAMAGES) {
    open_disk("", "");
    static _Alignas(4096) char block[BLOCK], target[BLOCK];
    int file = disk_descriptor();
    pw_disk_space *space = take_filled(2 * BLOCK, 1);
    if (_i != STALE)
        fill_space(space, 2 * BLOCK, 2);
    if (_i != ZEROED)
        ck_assert_int_eq(pread(file, block, BLOCK, _i == MISPLACED ? 0 : BLOCK), BLOCK);
    fill_space(space, 2 * BLOCK, 2);
    if (_i == FLIPPED)
        block[BLOCK - 1] ^= 0x10;
    ck_assert_int_eq(pwrite(file, block, BLOCK, BLOCK), BLOCK);
    if (_i == CUT_OFF)
        ck_assert_int_eq(ftruncate(file, BLOCK + 4096), 0);
    ck_assert_int_eq(pw_disk_read(space, BLOCK, target, 100), PAGEWEAVE_DISK_ERROR);
    CONTAINS(pageweave_last_error(), _i == CUT_OFF ? "a short read" : "changed");
    ck_assert_mem_eq(target, (char[100]){0}, 100);
    check_space(space, BLOCK, 2);
}
END_TEST

TEST(old_data_does_not_pass_for_a_write_that_failed) {
    open_disk("", "");
    static char block[BLOCK];
    pw_disk_space *space = take_filled(BLOCK, 1);
    fail_disk(DISK_WRITE_ERROR, 1, false);
    ck_assert_int_eq(pw_disk_write(space, 0, block, BLOCK), PAGEWEAVE_DISK_ERROR);
    ck_assert_int_eq(pw_disk_read(space, 0, block, BLOCK), PAGEWEAVE_DISK_ERROR);
}
END_TEST

static const struct {
    bool writes;
    size_t offset, size;
} misuses[] = {{true, 1, BLOCK - 1},    {true, 0, 100},        {true, BLOCK, 2 * BLOCK},
               {true, BLOCK, SIZE_MAX}, {false, 2 * BLOCK, 1}, {false, 1, SIZE_MAX}};

static void misuse(void *index) {
    static char bytes[2 * BLOCK];
    size_t i = (size_t)index;
    open_disk("", "");
    pw_disk_space *space = take_space(2 * BLOCK);
    rmdir(disk_folder);
    said();
    if (misuses[i].writes)
        pw_disk_write(space, misuses[i].offset, bytes, misuses[i].size);
    else
        pw_disk_read(space, misuses[i].offset, bytes, misuses[i].size);
}

TEST_LOOP(a_transfer_that_would_harm_other_data_aborts, COUNT(misuses)) {
    int status = in_child(misuse, (void *)(size_t)_i);
    ck_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}
END_TEST

TEST(the_validator_notices_a_piece_that_has_moved) {
    open_disk("", "");
    take_space(BLOCK);
    pw_range *piece = take_space(BLOCK)->pieces;
    piece->start -= BLOCK;
    ck_assert_int_ne(pw_disk_validate(), PAGEWEAVE_OK);
    piece->start += BLOCK;
    OK(pw_disk_validate());
}
END_TEST

static int compare_words(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* Two flips that gave the same checksum would be a change of two bits that goes unnoticed. */
TEST_LOOP(every_flipped_bit_gives_a_checksum_of_its_own, 2) {
    enum { SIZE = 1024, BITS = 8 * SIZE };
    unsigned char *bytes = _i ? calloc(1, SIZE) : (unsigned char *)random_bytes(SIZE, 1);
    static uint64_t sums[BITS + 2];
    for (int bit = 0; bit < BITS; bit++) {
        bytes[bit / 8] ^= (unsigned char)(1 << bit % 8);
        sums[bit] = pw_checksum(bytes, SIZE);
        bytes[bit / 8] ^= (unsigned char)(1 << bit % 8);
    }
    sums[BITS] = pw_checksum(bytes, SIZE); /* and the last stays 0, as for a block never written */
    qsort(sums, COUNT(sums), sizeof *sums, compare_words);
    for (int i = 1; i < COUNT(sums); i++)
        REQUIRE(sums[i] != sums[i - 1], "two checksums are the same");
    free(bytes);
}
END_TEST

TEST_LOOP(a_lack_of_host_memory_loses_no_space, 4) {
    disk_folder = enter_scratch_folder();
    start("", "disk:.,disk_limit:1M");
    pw_disk_space *space = NULL;
    fail_host(_i + 1, false);
    pageweave_status status = pw_disk_open();
    if (status == PAGEWEAVE_OK)
        status = pw_disk_take(BLOCK, &space);
    ck_assert_int_eq(status, PAGEWEAVE_OUT_OF_HOST_MEMORY);
    OK(pw_disk_open());
    take_space(MIB);
}
END_TEST

TEST(a_thread_that_can_get_no_buffer_says_so_and_may_try_again) {
    open_disk("", "");
    pw_disk_space *space = take_space(1);
    char byte = 0;
    rlim_t before = set_limit(RLIMIT_AS, 0);
    pageweave_status written = pw_disk_write(space, 0, &byte, 1);
    pageweave_status read = pw_disk_read(space, 0, &byte, 1);
    set_limit(RLIMIT_AS, before);
    ck_assert(written == PAGEWEAVE_DISK_ERROR && read == PAGEWEAVE_DISK_ERROR);
    CONTAINS(pageweave_last_error(), "no host memory");
    OK(pw_disk_write(space, 0, &byte, 1));
}
END_TEST

enum { THREADS = 8 };

typedef struct {
    pw_disk_space *shared;
    size_t index;
} share;

static void *use_own_chunk_and_space(void *argument) {
    const share *own = argument;
    char *chunk = random_bytes(CHUNK, own->index), *found = malloc(CHUNK);
    for (int round = 0; round < 4; round++) {
        OK(pw_disk_write(own->shared, own->index * CHUNK, chunk, CHUNK));
        pw_disk_space *space = take_filled(3 * BLOCK, round);
        pw_disk_trim();
        OK(pw_disk_read(own->shared, own->index * CHUNK, found, CHUNK));
        REQUIRE(!memcmp(chunk, found, CHUNK), "chunk %zu has changed", own->index);
        check_space(space, 3 * BLOCK, round);
        pw_disk_give(space);
    }
    free(chunk);
    free(found);
    return NULL;
}

TEST(threads_share_a_space_while_others_come_and_go) {
    open_disk("", "disk_limit:8M");
    pw_disk_space *shared = take_space(THREADS * CHUNK);
    pthread_t threads[THREADS];
    share shares[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        shares[i] = (share){shared, i};
        ck_assert_int_eq(pthread_create(&threads[i], NULL, use_own_chunk_and_space, &shares[i]), 0);
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    ck_assert_int_eq(disk_stats().disk_bytes.current, THREADS * CHUNK);
}
END_TEST
