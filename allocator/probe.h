#pragma once

#include "allocator/types.h"

/* Sets device->ability by really mapping a page, twice if stitching is wanted, and says what
 * had to be given up. Fails only if the GPU is too full to tell. */
pageweave_status pw_probe(pw_device *device, size_t *granularity);
