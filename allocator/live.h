/* A GPU's live blocks, by address. They are chained, not probed for as in a pw_table, so that
 * adding one neither fails nor waits for memory. */
#pragma once

#include "allocator/types.h"

bool pw_live_open(pw_live *live);
pw_block *pw_live_find(const pw_live *live, uintptr_t address);
void pw_live_add(pw_live *live, pw_block *block);
void pw_live_remove(pw_live *live, const pw_block *block);

/* The first after `block`, in no order, or the first of all after NULL. */
pw_block *pw_live_next(const pw_live *live, const pw_block *block);
