/* Giving memory back to the driver. Both release the lock while they wait for the GPU. */
#pragma once

#include "allocator/types.h"

/* Releases free pages, from the top down, until no more than `target` bytes are reserved. */
pageweave_status pw_trim(pw_device *device, size_t target);

/* For when more than the ceiling is reserved. Enters the context itself. A free may not wait, so it
 * trims only if the streams are past their frees, and otherwise leaves it to the next request. */
void pw_trim_for_headroom(pw_device *device, bool may_wait);
