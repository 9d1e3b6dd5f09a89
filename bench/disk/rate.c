/* The disk tier's rate beside fio's, on the same folder in the same run.
 *
 * The tier is driven as the staging workers drive it: eight threads, each moving every eighth chunk
 * of 1 MiB. Both sides reserve a new file, write it once and read it once. They take turns, since
 * a disk's speed drifts, and each figure is the median of its rounds. */
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "allocator/base/parse.h"
#include "offload/host/disk.h"

#define CHUNK PW_MIB

enum { THREADS = 8, ROUNDS = 7 };
enum { WRITE, READ, DIRECTIONS };

static const char *const direction_names[DIRECTIONS] = {"write", "read"};

static _Noreturn void die(const char *reason) {
    fprintf(stderr, "disk_rate: %s\n", reason);
    exit(1);
}

static void must(pageweave_status status) {
    if (status != PAGEWEAVE_OK)
        die(pageweave_last_error());
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

typedef struct {
    pw_disk_space *space;
    size_t first, size;
    int direction;
} stripe;

static void *move_stripe(void *argument) {
    const stripe *own = argument;
    uint64_t *slot = malloc(CHUNK);
    if (!slot)
        die("out of memory");
    /* Some disks compress, or skip a chunk that they have seen, so no two are alike. */
    for (size_t i = 0; i < CHUNK / sizeof *slot; i++)
        slot[i] = (i ? slot[i - 1] : own->first) * 6364136223846793005ULL + 1;
    for (size_t offset = own->first; offset < own->size; offset += THREADS * CHUNK) {
        slot[0] = own->direction == WRITE ? offset : ~offset;
        must(own->direction == WRITE ? pw_disk_write(own->space, offset, slot, CHUNK)
                                     : pw_disk_read(own->space, offset, slot, CHUNK));
        if (slot[0] != offset)
            die("a chunk came back in the wrong place");
    }
    free(slot);
    return NULL;
}

static double rate_of_tier(pw_disk_space *space, size_t size, int direction) {
    pthread_t threads[THREADS];
    stripe stripes[THREADS];
    double began = seconds();
    for (size_t i = 0; i < THREADS; i++) {
        stripes[i] = (stripe){space, i * CHUNK, size, direction};
        if (pthread_create(&threads[i], NULL, move_stripe, &stripes[i]))
            die("a thread cannot start");
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return (double)size / (seconds() - began);
}

/* Returns fio's standard output. It runs in the current folder. */
static FILE *start_fio(char *const *arguments, pid_t *child) {
    int ends[2];
    posix_spawn_file_actions_t actions;
    if (pipe(ends) || posix_spawn_file_actions_init(&actions) ||
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO) ||
        posix_spawnp(child, "fio", &actions, NULL, arguments, environ))
        die("fio cannot be started; is it installed?");
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    return fdopen(ends[0], "r");
}

/* The places of the bandwidths, in KiB/s, in version 3 of fio's terse output. */
static const int bandwidth_fields[DIRECTIONS] = {[WRITE] = 48, [READ] = 7};

static double rate_of_fio(size_t size, int direction) {
    char name[64], length[64], pattern[64], line[16384] = "";
    snprintf(name, sizeof name, "--filename=pageweave-fio-%d", getpid());
    snprintf(length, sizeof length, "--size=%zu", size);
    snprintf(pattern, sizeof pattern, "--rw=%s", direction_names[direction]);
    char *const arguments[] = {"fio",
                               "--name=sequential",
                               name,
                               length,
                               pattern,
                               "--direct=1",
                               "--ioengine=libaio",
                               "--iodepth=32",
                               "--bs=1M",
                               "--output-format=terse",
                               "--terse-version=3",
                               direction == READ ? "--unlink=1" : "--unlink=0",
                               NULL};
    pid_t child = 0;
    int status = 0;
    FILE *output = start_fio(arguments, &child);
    while (fgets(line, sizeof line, output) && strncmp(line, "3;", 2) != 0)
        continue;
    waitpid(child, &status, 0);
    fclose(output);
    const char *field = line;
    for (int i = 1; field && i < bandwidth_fields[direction]; i++)
        field = strchr(field + 1, ';');
    if (status || !field) {
        unlink(strchr(name, '=') + 1);
        die("fio failed");
    }
    return strtod(field + 1, NULL) * (double)PW_KIB;
}

static int compare(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double print_median(const char *name, double rates[ROUNDS]) {
    qsort(rates, ROUNDS, sizeof *rates, compare);
    printf("  %s %.2f GB/s (%.2f to %.2f)", name, rates[ROUNDS / 2] / 1e9, rates[0] / 1e9,
           rates[ROUNDS - 1] / 1e9);
    return rates[ROUNDS / 2];
}

int main(int count, char **arguments) {
    size_t size = 2 * PW_GIB;
    if (count < 2 || count > 3 || (count == 3 && !pw_parse_size(pw_text_of(arguments[2]), &size)) ||
        size < THREADS * CHUNK)
        die("usage: disk_rate FOLDER [SIZE, 8M or more]");
    size = pw_round_down(size, THREADS * CHUNK);
    if (chdir(arguments[1]))
        die("the folder cannot be entered");
    must(pageweave_configure("disk:.", NULL, 0));
    must(pw_disk_open());

    double tier[DIRECTIONS][ROUNDS], fio[DIRECTIONS][ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        pw_disk_space *space = NULL;
        must(pw_disk_take(size, &space));
        for (int direction = 0; direction < DIRECTIONS; direction++)
            tier[direction][round] = rate_of_tier(space, size, direction);
        pw_disk_give(space);
        pw_disk_trim();
        for (int direction = 0; direction < DIRECTIONS; direction++)
            fio[direction][round] = rate_of_fio(size, direction);
    }
    printf("%s in %s, the median and range of %d rounds\n", PW_SIZE(size), arguments[1], ROUNDS);
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        printf("%-5s", direction_names[direction]);
        double ours = print_median("pageweave", tier[direction]);
        printf("  ratio %.2f\n", ours / print_median("fio", fio[direction]));
    }
    return 0;
}
