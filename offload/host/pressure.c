#include "offload/host/pressure.h"

#include "allocator/base/units.h"
#include "offload/host/machine.h"

/* The reserve is what others can take in the time that it takes to notice, and to give back. */
#define LARGEST_RESERVE (8 * PW_GIB)

static void keep_least_to_spare(pw_ram_bound bound, void *result) {
    int64_t *least = result;
    int64_t spare = bound.available - (int64_t)pw_min(bound.size / 8, LARGEST_RESERVE);
    if (spare < *least)
        *least = spare;
}

int64_t pw_ram_to_spare(void) {
    int64_t least = INT64_MAX;
    pw_visit_ram_bounds(keep_least_to_spare, &least);
    return least;
}
