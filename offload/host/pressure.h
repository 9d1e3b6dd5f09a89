/* Whether RAM is running short, whoever is using it. */
#pragma once

#include <stdint.h>

/* How much this process could still take before the machine, or any cgroup above it, is down to its
 * reserve: an eighth of its size, and at most 8 GiB. Negative if one is that far below it. The ram
 * option plays no part, and what cannot be read sets no bound, so the result may be near INT64_MAX.
 * Any thread may ask, and often. */
int64_t pw_ram_to_spare(void);
