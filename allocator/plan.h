/* Choosing the pages for a stretch of a mapping. Nothing here maps any.
 *
 * To refit a mapping is to take a stretch of it, and map just the positions there that are empty or
 * whose pages are taken. The free pages are those of the last survey. */
#pragma once

#include "allocator/types.h"

typedef struct {
    const pw_block *block;
    pw_mapping *mapping;
    size_t first, pages; /* the stretch */
    size_t spare;        /* free pages that the chosen runs have beyond it */
    uint32_t *wanted;    /* a page for each of its positions */
    pw_run *runs;        /* scratch for the free pages */
    bool with_margins;
} pw_plan;

/* Sets the mapping and the stretch, if an idle mapping is nearly right and its work has finished.
 */
void pw_plan_refit(pw_device *device, pw_plan *work);

/* Says what is wanted in the stretch, which may grow at its ends. Returns the block's offset. */
size_t pw_plan_pages(pw_device *device, pw_plan *work);

void pw_plan_mark_wanted(pw_device *device, const pw_plan *work, bool marked);
