#include "offload/host/machine.h"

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

/* Above memory.high a process is not killed, but throttled nearly to a halt. */
static size_t lowest_above(const char *root, const char *controller, char *group) {
    const char *names[] = {"memory.max", "memory.high", "memory.limit_in_bytes"};
    size_t lowest = SIZE_MAX;
    for (;;) {
        for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
            char path[2 * PATH_MAX];
            snprintf(path, sizeof path, "%s%s%s/%s", root, controller, group, names[i]);
            lowest = pw_min(lowest, read_limit(path));
        }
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
            lowest = pw_min(lowest, lowest_above(root, "", line + 3));
        else if (version_1)
            lowest = pw_min(lowest, lowest_above(root, "/memory", version_1 + strlen(":memory:")));
    }
    fclose(file);
    return lowest;
}

size_t pw_usable_ram(void) {
    size_t machine = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    return pw_min(machine, pw_cgroup_limit("/proc/self/cgroup", "/sys/fs/cgroup"));
}

static long number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

/* In Slurm's notation, "4(x2),1" is four tasks on each of two nodes and one on a third. */
static long tasks_on_this_node(const char *variable) {
    long node = number_in("SLURM_NODEID"), tasks = 0;
    for (char *rest = getenv(variable); rest && node >= 0; rest = strchr(rest, ',')) {
        tasks = strtol(rest + (*rest == ','), &rest, 10);
        node -= strncmp(rest, "(x", 2) ? 1 : strtol(rest + 2, NULL, 10);
    }
    return tasks;
}

static long slurm_ranks(void) {
    long tasks = tasks_on_this_node("SLURM_STEP_TASKS_PER_NODE");
    const char *kind = getenv("ENVIRONMENT");
    /* A batch script is told the size of its job, but without srun it runs only once. */
    if (tasks > 0 || (kind && !strcmp(kind, "BATCH")))
        return tasks;
    tasks = tasks_on_this_node("SLURM_NTASKS_PER_NODE");
    return tasks > 0 ? tasks : tasks_on_this_node("SLURM_TASKS_PER_NODE");
}

/* Slurm comes last, since its one task is often another launcher. */
static size_t local_ranks(void) {
    const char *names[] = {
        "LOCAL_WORLD_SIZE",           /* torchrun and accelerate */
        "LOCAL_SIZE",                 /* DeepSpeed */
        "HOROVOD_LOCAL_SIZE",         /* Horovod */
        "OMPI_COMM_WORLD_LOCAL_SIZE", /* Open MPI */
        "MPI_LOCALNRANKS",            /* Intel MPI and MPICH */
        "MV2_COMM_WORLD_LOCAL_SIZE",  /* MVAPICH */
    };
    long ranks = 0;
    for (size_t i = 0; ranks <= 0 && i < sizeof names / sizeof *names; i++)
        ranks = number_in(names[i]);
    if (ranks <= 0)
        ranks = slurm_ranks();
    return ranks > 0 ? (size_t)ranks : 1;
}

static size_t total_ram(const pw_options *options) {
    return options->ram != PW_AUTO ? options->ram : pw_usable_ram();
}

/* From a file of lines such as "MemAvailable:  1024 kB". */
static size_t read_figure(const char *path, const char *name, size_t otherwise) {
    FILE *file = fopen(path, "re");
    if (!file)
        return otherwise;
    size_t figure = otherwise;
    for (char line[256]; fgets(line, sizeof line, file);)
        if (!strncmp(line, name, strlen(name)))
            figure = strtoull(line + strlen(name), NULL, 10) * PW_KIB;
    fclose(file);
    return figure;
}

pw_ram pw_survey_ram(void) {
    size_t given = pw_ram_option(), total = given != PW_AUTO ? given : pw_usable_ram();
    return (pw_ram){.total = total,
                    .available = given != PW_AUTO
                                     ? total
                                     : read_figure("/proc/meminfo", "MemAvailable:", total),
                    .anonymous = read_figure("/proc/self/status", "RssAnon:", 0),
                    .ranks = local_ranks()};
}

/* Pinned pages cannot be swapped or reclaimed: leave the rest of the machine half. But
 * overflow:auto may need all of host_limit pinned. */
size_t pw_pinned_limit(const pw_options *options) {
    if (options->pinned_limit == PW_AUTO && options->overflow == PW_AUTO)
        return pw_min(pw_host_limit(options), PW_LARGEST_REQUEST);
    return options->pinned_limit != PW_AUTO ? options->pinned_limit
                                            : total_ram(options) / 2 / local_ranks();
}

size_t pw_host_limit(const pw_options *options) {
    return options->host_limit != PW_AUTO ? options->host_limit
                                          : total_ram(options) / 3 * 2 / local_ranks();
}
