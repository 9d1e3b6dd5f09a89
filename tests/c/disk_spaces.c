#include "tests/c/disk_spaces.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

const char *disk_folder;

void open_disk(const char *card, const char *options) {
    disk_folder = enter_scratch_folder();
    OK(pageweave_configure("disk:.", NULL, 0));
    start(card, options);
    OK(pw_disk_open());
}

pw_disk_space *take_space(size_t size) {
    /* Many tests end with their spaces taken. This keeps them in LeakSanitizer's sight. */
    static void *volatile taken[1024];
    static atomic_uint count;
    pw_disk_space *space = NULL;
    OK(pw_disk_take(size, &space));
    taken[count++ % COUNT(taken)] = space;
    OK(pw_disk_validate());
    return space;
}

char *random_bytes(size_t size, uint64_t seed) {
    char *bytes = malloc(size + sizeof seed);
    for (size_t at = 0; at < size; at += sizeof seed) {
        draw(&seed, 2);
        memcpy(bytes + at, &seed, sizeof seed);
    }
    return bytes;
}

void fill_space(pw_disk_space *space, size_t size, uint64_t seed) {
    char *bytes = random_bytes(size, seed);
    OK(pw_disk_write(space, 0, bytes, size));
    free(bytes);
}

pw_disk_space *take_filled(size_t size, uint64_t seed) {
    pw_disk_space *space = take_space(size);
    fill_space(space, size, seed);
    return space;
}

void check_space(const pw_disk_space *space, size_t size, uint64_t seed) {
    char *expected = random_bytes(size, seed), *found = calloc(1, size + 1);
    OK(pw_disk_read(space, 0, found, size));
    REQUIRE(!memcmp(found, expected, size), "a space of %zu bytes has changed", size);
    free(expected);
    free(found);
}

int disk_descriptor(void) {
    for (int file = 0; file < 256; file++) {
        char link[64], target[PATH_MAX] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%d", file);
        if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, disk_folder) == target)
            return file;
    }
    return -1;
}

struct stat file_status(void) {
    struct stat status;
    ck_assert_int_eq(fstat(disk_descriptor(), &status), 0);
    return status;
}

size_t bytes_on_disk(void) { return (size_t)file_status().st_blocks * 512; }
