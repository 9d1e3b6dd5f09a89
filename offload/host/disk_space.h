/* What disk.c, which hands out spaces, shares with disk_blocks.c, which fills them. */
#pragma once

#include "allocator/base/ranges.h"

/* Only the checksums change while it is taken, so reading and writing need no lock. */
struct pw_disk_space {
    size_t size;
    pw_range *pieces; /* of the file, each of whole blocks */
    uint64_t checksums[];
};
