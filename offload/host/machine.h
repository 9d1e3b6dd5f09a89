#pragma once

#include <stdint.h>

#include "allocator/base/options.h"

/* The options of these names, or what the machine allows each of its ranks. */
size_t pw_pinned_limit(const pw_options *options);
size_t pw_host_limit(const pw_options *options);

/* The staging ring counts against host_limit, and may take this much of it. */
static inline size_t pw_ring_limit(size_t host_limit) { return host_limit / 8; }

/* The RAM that this process may use: the machine's, or its cgroup's limit if that is lower. */
size_t pw_usable_ram(void);

typedef struct {
    size_t total, available;
    size_t anonymous; /* what this process has resident, but for files and pinned memory */
    size_t ranks;     /* on this host */
} pw_ram;

/* The ram option stands for a host on which nothing else runs. */
pw_ram pw_survey_ram(void);

/* The machine, or a cgroup that has a limit. */
typedef struct {
    size_t size;
    int64_t available; /* with the page cache; negative past the limit, and INT64_MAX if unknown */
} pw_ram_bound;

typedef void pw_ram_visitor(pw_ram_bound bound, void *result);

/* Visits the machine and each such cgroup above this process. Everything is read anew, since limits
 * change and processes are moved. It takes no lock, and allocates nothing. */
void pw_visit_ram_bounds(pw_ram_visitor *visit, void *result);

/* The lowest memory limit on the way up from each cgroup listed in `membership`, a file like
 * /proc/self/cgroup, with the cgroup file system at `root`. SIZE_MAX if there is none. */
size_t pw_cgroup_limit(const char *membership, const char *root);
