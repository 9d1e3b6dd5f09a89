#pragma once

#include "allocator/types.h"

/* At the free of an exported block: closes the descriptors that only it needed. */
void pw_export_end(pw_device *device, const pw_block *block);
