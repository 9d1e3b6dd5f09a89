/* When to stitch, and when to grow instead.
 *
 * Stitching keeps reserved memory at what is needed, but costs driver calls whenever the layout
 * changes. A new page costs them once. So while headroom stays free, a job may have some slack.
 * None of it is lost: on a full GPU, every whole free page is stitched. */
#pragma once

#include "allocator/types.h"

/* For a block that fits no hole and no mapping. */
pageweave_status pw_stitch_or_grow(pw_device *device, pw_block *block, size_t keep_free);

/* Whether stitching has saved enough memory for some to be spent on making it cheap. */
bool pw_relies_on_stitching(const pw_device *device);

/* The pages by which the lasting zone may grow now. */
size_t pw_slack_for_lasting(const pw_device *device);
