/* The memory behind a home: one driver allocation, on the GPU or on the host. */
#pragma once

#include "allocator/types.h"

/* GPU memory leaves headroom free. A refusal by the host is PAGEWEAVE_OUT_OF_HOST_MEMORY. */
pageweave_status pw_backing_create(pw_device *device, pw_home *home, bool on_host);

/* Maps it if it is not mapped, and lets the GPU and its peers read and write it. */
pageweave_status pw_backing_map(pw_device *device, pw_home *home);
pageweave_status pw_backing_unmap(pw_device *device, pw_home *home);

/* Unmaps and releases it. Call it again after a failure. */
pageweave_status pw_backing_drop(pw_device *device, pw_home *home);

/* Of all GPUs together. It takes no lock. */
size_t pw_host_page_bytes(void);
