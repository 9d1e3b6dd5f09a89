/* Waiting until no other thread can give the GPU work.
 *
 * The driver has no call that holds back other threads' launches. So this watches the threads
 * themselves, through /proc, after the owner has stopped those that it can stop. */
#pragma once

#include "allocator/types.h"

/* Succeeds once the GPU is idle and every other thread has slept, without a break, from before the
 * GPU was waited for. It is false if that does not come about within `patience` milliseconds. */
pageweave_status pw_await_stillness(pw_device *device, unsigned patience, bool *is_still);
