#pragma once

#include <stddef.h>

/* The RAM that this process may use: the machine's, or its cgroup's limit if that is lower. */
size_t pw_usable_ram(void);

/* The lowest memory limit on the way up from each cgroup listed in `membership`, a file like
 * /proc/self/cgroup, with the cgroup file system at `root`. SIZE_MAX if there is none. */
size_t pw_cgroup_limit(const char *membership, const char *root);
