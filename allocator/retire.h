/* Returning a freed block's memory to its stream's holes. No mapping changes. */
#pragma once

#include "allocator/types.h"

void pw_retire(pw_device *device, pw_block *block);

/* Retires blocks whose recorded streams have finished with them. */
void pw_retire_finished(pw_device *device, bool thorough);

/* A block in a home is retired only here, after the GPU is known to have got past its free. Needs
 * the context entered. */
void pw_retire_from_homes(pw_device *device);
