/* Calls to empty the cache: which are carried out at once, and which wait until the job pauses. */
#pragma once

#include <stdbool.h>

#include "allocator/base/report.h"

/* As pageweave_offload_empty_cache. Pass `can_put_off` only if the watcher is running. */
pageweave_status pw_empty_unless_in_a_loop(bool can_put_off);

/* Call it once a tick. It is true once for a call that was put off, when the job has paused. */
bool pw_emptying_is_due(pageweave_offload_stats store);
