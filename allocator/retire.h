/* Returning a freed block's memory to its stream's holes. No mapping changes. */
#pragma once

#include "allocator/types.h"

void pw_retire(pw_device *device, pw_block *block);

/* Retires blocks whose recorded streams have finished with them. */
void pw_retire_finished(pw_device *device, bool thorough);
