/* The cache of views. Each stays mapped after its block is freed, and is checked only when wanted,
 * so nothing is ever invalidated. */
#pragma once

#include "allocator/types.h"

/* Gives the block an idle view whose leading pages are all in the last survey. No driver call. */
bool pw_views_reuse(pw_device *device, pw_block *block);

/* These two are for stitch.c. A new view maps nothing, and may be dropped while it is idle. */
pageweave_status pw_view_create(pw_device *device, pw_stream *stream, size_t pages, pw_view **view);
void pw_view_occupy(pw_device *device, pw_view *view, pw_block *block);
pageweave_status pw_view_unmap(pw_device *device, pw_view *view, size_t position);

/* Whether no work can still be using it. */
bool pw_view_is_quiet(pw_device *device, const pw_view *view);

void pw_view_vacate(pw_device *device, const pw_block *block);

/* May release the lock, to wait for the device. */
void pw_views_enforce_budget(pw_device *device);

/* Unmaps the marked pages from every view, and all that follows them. They must be idle. */
pageweave_status pw_views_drop_marked(pw_device *device);
