/* The simulator's disk: what it charges, and how it keeps sparse data. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "tests/c/disk_spaces.h"

TEST(the_simulator_charges_the_disks_rates) {
    open_disk("disk_read:1G,disk_write:512M", "");
    int64_t before = counter("nanoseconds");
    check_space(take_filled(8 * MIB, 1), 8 * MIB, 1);
    double expected = 1e9 * (8.0 / 1024 + 8.0 / 512);
    ck_assert_double_eq_tol((double)counter("disk_nanoseconds"), expected, 10);
    ck_assert_double_eq_tol((double)(counter("nanoseconds") - before), 1.1 * expected,
                            0.05 * expected);
    ck_assert_int_eq(counter("bytes_to_disk"), 8 * MIB);
    ck_assert_int_eq(counter("bytes_from_disk"), 8 * MIB);
}
END_TEST

static void *read_chunk(void *space) {
    char *chunk = malloc(CHUNK);
    OK(pw_disk_read(space, 0, chunk, CHUNK));
    free(chunk);
    return (void *)counter("nanoseconds");
}

TEST(threads_wait_their_turn_for_the_simulated_disk) {
    open_disk("disk_read:512K,disk_write:512K", "");
    pw_disk_space *space = take_filled(CHUNK, 1);
    for (int seconds = 2; seconds <= 4; seconds++) {
        pthread_t thread;
        void *ended = NULL;
        ck_assert_int_eq(pthread_create(&thread, NULL, read_chunk, space), 0);
        pthread_join(thread, &ended);
        ck_assert_double_eq_tol((double)(intptr_t)ended / 1e9, seconds, 0.01);
    }
}
END_TEST

static size_t peak_ram(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return (size_t)usage.ru_maxrss * KIB;
}

TEST(sparse_data_takes_neither_disk_nor_ram_and_small_copies_come_back) {
    enum { ROUNDS = 8, LARGE = 32 * MIB, SMALL = 100 * KIB };
    open_disk("data:sparse,disk:1T", "");
    take_space(100 * GIB);
    char *pageable = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pw_disk_space *large[ROUNDS], *small[ROUNDS];
    size_t before = peak_ram();
    for (int i = 0; i < ROUNDS; i++) {
        small[i] = take_filled(SMALL, i);
        large[i] = take_space(LARGE);
        OK(pw_disk_write(large[i], 0, pageable, LARGE));
    }
    for (int i = 0; i < ROUNDS; i++) {
        OK(pw_disk_read(large[i], 0, pageable, LARGE));
        check_space(small[i], SMALL, i);
        for (size_t at = 0; at < LARGE; at += CHUNK) {
            OK(pw_disk_read(small[at / CHUNK % ROUNDS], 0, pageable, BLOCK));
            OK(pw_disk_write(large[i], at, pageable, CHUNK));
        }
    }
#ifdef __SANITIZE_THREAD__
    before += 5 * (size_t)LARGE; /* its shadow of `pageable` */
#endif
    ck_assert_uint_lt(peak_ram(), before + LARGE * 3 / 4);
    ck_assert_uint_le(bytes_on_disk(), SLACK);
}
END_TEST
