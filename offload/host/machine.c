#include "offload/host/machine.h"

#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "allocator/base/units.h"

#define MEMBERSHIP "/proc/self/cgroup"
#define CGROUP_ROOT "/sys/fs/cgroup"

enum { LONGEST_TEXT = 8192 };

/* The kernel gives each of these files in one read. One that cannot be read is empty. */
static void read_text(const char *path, char text[LONGEST_TEXT]) {
    ssize_t length = 0;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        length = read(file, text, LONGEST_TEXT - 1);
        close(file);
    }
    text[length > 0 ? length : 0] = '\0';
}

/* The number after `name` on the line that begins with it, in bytes. */
static size_t figure_in(const char *text, const char *name, size_t unit, size_t otherwise) {
    const char *line = strstr(text, name);
    while (line && line != text && line[-1] != '\n')
        line = strstr(line + 1, name);
    if (!line)
        return otherwise;
    char *digits = (char *)line + strlen(name), *end = NULL;
    size_t figure = strtoull(digits, &end, 10);
    /* No limit is "max" in version 2 of cgroups, and nearly 2^63 in version 1. */
    return end == digits || figure >= PW_LARGEST_REQUEST / unit ? otherwise : figure * unit;
}

/* The two versions of cgroups name the same things differently. */
typedef struct {
    const char *mount, *limits[3], *usage, *active_files, *inactive_files;
} cgroup_names;

static const cgroup_names version_1 = {.mount = "/memory",
                                       .limits = {"memory.limit_in_bytes"},
                                       .usage = "memory.usage_in_bytes",
                                       .active_files = "total_active_file ",
                                       .inactive_files = "total_inactive_file "};

/* Above memory.high a process is not killed, but throttled nearly to a halt. */
static const cgroup_names version_2 = {.mount = "",
                                       .limits = {"memory.max", "memory.high"},
                                       .usage = "memory.current",
                                       .active_files = "active_file ",
                                       .inactive_files = "inactive_file "};

typedef struct {
    const char *root;
    const cgroup_names *names;
    char *path; /* below the mount */
} cgroup;

static void read_cgroup_text(const cgroup *group, const char *name, char text[LONGEST_TEXT]) {
    char path[PATH_MAX + LONGEST_TEXT];
    snprintf(path, sizeof path, "%s%s%s/%s", group->root, group->names->mount, group->path, name);
    read_text(path, text);
}

static size_t read_cgroup_number(const cgroup *group, const char *name) {
    char text[LONGEST_TEXT];
    read_cgroup_text(group, name, text);
    return figure_in(text, "", 1, SIZE_MAX);
}

/* The kernel drops the pages of files before it kills. It lists shared memory, which it cannot
 * drop, with the anonymous pages. */
static int64_t available_in(const cgroup *group, size_t limit) {
    size_t usage = read_cgroup_number(group, group->names->usage);
    if (usage == SIZE_MAX)
        return INT64_MAX;
    char text[LONGEST_TEXT];
    read_cgroup_text(group, "memory.stat", text);
    size_t files = figure_in(text, group->names->active_files, 1, 0) +
                   figure_in(text, group->names->inactive_files, 1, 0);
    return (int64_t)limit - (int64_t)pw_saturating_sub(usage, files);
}

static void visit_upwards(cgroup group, pw_ram_visitor *visit, void *result) {
    for (;;) {
        size_t limit = SIZE_MAX;
        for (const char *const *name = group.names->limits; *name; name++)
            limit = pw_min(limit, read_cgroup_number(&group, *name));
        if (limit != SIZE_MAX)
            visit((pw_ram_bound){limit, available_in(&group, limit)}, result);
        char *slash = strrchr(group.path, '/');
        if (!slash)
            return;
        *slash = '\0';
    }
}

static void visit_cgroups(const char *membership, const char *root, pw_ram_visitor *visit,
                          void *result) {
    char text[LONGEST_TEXT], *rest = text;
    read_text(membership, text);
    for (char *line = NULL; (line = strsep(&rest, "\n"));) {
        size_t length = strlen(line);
        if (length && line[length - 1] == '/') /* or the root would be read twice */
            line[length - 1] = '\0';
        char *controller = strstr(line, ":memory:");
        if (!strncmp(line, "0::", 3))
            visit_upwards((cgroup){root, &version_2, line + 3}, visit, result);
        else if (controller)
            visit_upwards((cgroup){root, &version_1, controller + strlen(":memory:")}, visit,
                          result);
    }
}

void pw_visit_ram_bounds(pw_ram_visitor *visit, void *result) {
    char text[LONGEST_TEXT];
    read_text("/proc/meminfo", text);
    size_t available = figure_in(text, "MemAvailable:", PW_KIB, INT64_MAX);
    visit((pw_ram_bound){figure_in(text, "MemTotal:", PW_KIB, 0), (int64_t)available}, result);
    visit_cgroups(MEMBERSHIP, CGROUP_ROOT, visit, result);
}

static void keep_least_size(pw_ram_bound bound, void *result) {
    size_t *least = result;
    *least = pw_min(*least, bound.size);
}

static void keep_least_available(pw_ram_bound bound, void *result) {
    size_t *least = result;
    *least = pw_min(*least, bound.available > 0 ? (size_t)bound.available : 0);
}

size_t pw_cgroup_limit(const char *membership, const char *root) {
    size_t lowest = SIZE_MAX;
    visit_cgroups(membership, root, keep_least_size, &lowest);
    return lowest;
}

size_t pw_usable_ram(void) {
    size_t machine = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    return pw_min(machine, pw_cgroup_limit(MEMBERSHIP, CGROUP_ROOT));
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

pw_ram pw_survey_ram(void) {
    size_t given = pw_ram_option(), total = given != PW_AUTO ? given : pw_usable_ram();
    size_t available = total;
    if (given == PW_AUTO)
        pw_visit_ram_bounds(keep_least_available, &available);
    char status[LONGEST_TEXT];
    read_text("/proc/self/status", status);
    return (pw_ram){.total = total,
                    .available = available,
                    .anonymous = figure_in(status, "RssAnon:", PW_KIB, 0),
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
