/* Homes: addresses that stay valid while the memory behind them changes.
 *
 * Most lie outside the heap, in reservations of their own. Small blocks share one, and so do blocks
 * of one size that would otherwise waste much of it. The whole pages of a heap block can also be
 * made a home where they are. These need the GPU's lock, and the context entered. */
#pragma once

#include "allocator/types.h"

/* A new home has no memory, and one reference. It keeps memory only while it has blocks. */
pageweave_status pw_home_open(pw_device *device, size_t size, pw_home **home);
void pw_home_unref(pw_device *device, pw_home *home);

/* NULL if no home contains the address. */
pw_home *pw_home_at(const pw_device *device, uintptr_t address);

/* Addresses for one block, which hold a reference to their home. */
pageweave_status pw_homes_reserve(pw_device *device, size_t size, pw_home_use use,
                                  uintptr_t *address);

/* A block holds a reference to its home. */
void pw_home_admit(pw_device *device, pw_home *home, pw_block *block);
void pw_home_dismiss(pw_device *device, pw_block *block);

/* Keeps the block's home, if it has one, on the GPU for as long as the block lives. */
void pw_home_wire(pw_device *device, pw_block *block);

/* Makes these whole pages of a heap block its home. Without host memory it gets none. */
void pw_home_in_heap(pw_device *device, pw_block *block, pw_stretch pages);

/* Undoes that, if the pages are still the heap's. Returns whether the block now has no home. */
bool pw_home_forget(pw_device *device, pw_block *block);

/* Call the first before changing a home's blocks, memory or last use, and the second after. */
void pw_home_unlist(pw_device *device, pw_home *home);
void pw_home_list(pw_device *device, pw_home *home);

/* Counts as allocated only that part of each of its blocks which is on the GPU. */
void pw_home_recount(pw_device *device, const pw_home *home);

/* Waits, with the lock released, until no other thread is migrating it. */
void pw_home_await(pw_device *device, const pw_home *home);

/* If it needs that: maps the memory that has the data, and makes it writable. */
pageweave_status pw_home_repair(pw_device *device, pw_home *home);

/* Tries again to give back the memory that the driver would not take. */
void pw_homes_drop_leftovers(pw_device *device);
