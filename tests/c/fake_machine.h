/* Stands in for the kernel's files about RAM. A test begins on a machine with 1 TiB available and
 * no cgroups. Each call changes one file at once, so the library's threads may be reading
 * meanwhile. */
#pragma once

#include <stddef.h>

/* The defaults of host_limit and pinned_limit do not follow this total, which is not read from a
 * file for them. */
void set_machine_ram(size_t total, size_t available);

/* For /proc/meminfo, /proc/self/cgroup and anything under /sys/fs/cgroup. NULL removes the file. */
void set_machine_file(const char *path, const char *text);
