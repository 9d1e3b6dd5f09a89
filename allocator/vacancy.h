/* Giving back a heap block's pages while it keeps its addresses. These need the GPU's lock. */
#pragma once

#include "allocator/types.h"

/* What vacating would unmap: all but the ends that share a page with neighbours. May be empty. */
pw_stretch pw_whole_pages_of(const pw_device *device, const pw_block *block);

/* Does all that needs host memory, so that the next function cannot fail for lack of it. */
pageweave_status pw_prepare_to_vacate(pw_device *device, pw_block *block);

/* Needs the context entered, and the GPU done with the block. Even after a failure those pages have
 * lost their data. Call it again then. */
pageweave_status pw_vacate(pw_device *device, pw_block *block);
