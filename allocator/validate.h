#pragma once

#include "allocator/types.h"

/* Recounts the GPU from scratch, and names the first mismatch. */
pageweave_status pw_device_validate(const pw_device *device);
