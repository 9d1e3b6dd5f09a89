/* Giving memory back to the driver. Both release the lock while they wait for the device. */
#pragma once

#include "allocator/types.h"

/* Releases free pages, from the top down, until no more than `target` bytes are held. */
pageweave_status pw_trim(pw_device *device, size_t target);

/* For when more than the ceiling is held. Enters the context itself. */
void pw_trim_for_headroom(pw_device *device);
