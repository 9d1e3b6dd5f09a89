/* When RAM is given back unasked. A thread watches the machine and its cgroups, since the job may
 * be idle, or busy on the host, just when they run short. */
#pragma once

#include <stdbool.h>

/* If the thread cannot start, the next call tries again. */
void pw_watcher_start(void);

bool pw_watcher_has_started(void);
