#include "offload/machine.h"

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "allocator/base/units.h"

static size_t read_limit(const char *path) {
    char text[32] = "";
    FILE *file = fopen(path, "re");
    if (!file)
        return SIZE_MAX;
    bool read = fgets(text, sizeof text, file);
    fclose(file);
    char *end = text;
    unsigned long long limit = read ? strtoull(text, &end, 10) : 0;
    return end == text ? SIZE_MAX : (size_t)limit; /* "max" means none */
}

static size_t lowest_above(const char *root, const char *controller, char *group,
                           const char *name) {
    size_t lowest = SIZE_MAX;
    for (;;) {
        char path[2 * PATH_MAX];
        snprintf(path, sizeof path, "%s%s%s/%s", root, controller, group, name);
        lowest = pw_min(lowest, read_limit(path));
        char *slash = strrchr(group, '/');
        if (!slash)
            return lowest;
        *slash = '\0';
    }
}

size_t pw_cgroup_limit(const char *membership, const char *root) {
    size_t lowest = SIZE_MAX;
    FILE *file = fopen(membership, "re");
    if (!file)
        return lowest;
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *version_1 = strstr(line, ":memory:");
        if (!strncmp(line, "0::", 3))
            lowest = pw_min(lowest, lowest_above(root, "", line + 3, "memory.max"));
        else if (version_1)
            lowest = pw_min(lowest, lowest_above(root, "/memory", version_1 + strlen(":memory:"),
                                                 "memory.limit_in_bytes"));
    }
    fclose(file);
    return lowest;
}

size_t pw_usable_ram(void) {
    size_t machine = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    return pw_min(machine, pw_cgroup_limit("/proc/self/cgroup", "/sys/fs/cgroup"));
}

/* As torchrun and accelerate, Open MPI, and Intel MPI or MPICH announce it. */
static size_t local_ranks(void) {
    const char *names[] = {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *text = getenv(names[i]);
        long count = text ? strtol(text, NULL, 10) : 0;
        if (count > 0)
            return (size_t)count;
    }
    return 1;
}

/* Pinned pages cannot be swapped or reclaimed: leave the rest of the machine half. */
size_t pw_pinned_limit(const pw_options *options) {
    return options->pinned_limit != PW_AUTO ? options->pinned_limit
                                            : pw_usable_ram() / 2 / local_ranks();
}

size_t pw_host_limit(const pw_options *options) {
    return options->host_limit != PW_AUTO ? options->host_limit
                                          : pw_usable_ram() / 3 * 2 / local_ranks();
}
