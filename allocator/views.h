/* Stitched views, and the cache of idle ones.
 *
 * A block in a view takes the view's leading pages out of the heap, so no page serves live
 * blocks at two addresses. An idle view stays mapped and is checked only when wanted. */
#pragma once

#include "allocator/types.h"

/* Both place a block in the pages of a fresh survey that found enough of them. Reuse makes no
 * driver call. */
bool pw_views_reuse(pw_device *device, pw_block *block);
pageweave_status pw_views_build(pw_device *device, pw_block *block);

/* The block has left its view. */
void pw_view_vacate(pw_device *device, const pw_block *block);

/* Waits for the device if the host is so far ahead that the cache cannot shrink otherwise. */
void pw_views_enforce_budget(pw_device *device);

/* Cuts every view short at its first page that is marked as leaving. */
pageweave_status pw_views_drop_leaving(pw_device *device);

/* The heap page behind a view's page. */
size_t pw_view_page(const pw_view *view, size_t position);
