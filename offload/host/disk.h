/* The disk tier's file, and the space in it that holds one buffer's bytes.
 *
 * The file has no name, and its data bypasses the page cache. Each block has a checksum in RAM, so
 * data that comes back changed is never handed out. Every function may be called from any thread.
 * Those that read or write take as long as the disk does, so the caller holds no lock. */
#pragma once

#include <stdbool.h>

#include "allocator/base/report.h"
#include "allocator/base/units.h"

/* The unit of writing, and of checking. */
#define PW_DISK_BLOCK (64 * PW_KIB)

typedef struct pw_disk_space pw_disk_space;

/* Opens the file, if the options name a folder and it is not open yet. It fixes the options. */
pageweave_status pw_disk_open(void);

/* Whether the file is open. It takes no lock. */
bool pw_disk_is_on(void);

/* Past disk_limit, or on a full disk, it gives PAGEWEAVE_OUT_OF_HOST_MEMORY. */
pageweave_status pw_disk_take(size_t size, pw_disk_space **space);

/* No read or write of it may be running. NULL is allowed. */
void pw_disk_give(pw_disk_space *space);

/* Writes whole blocks, of which only the space's last may be short. Calls may overlap in time if
 * their blocks differ. These two take memory of any alignment, pinned or not, and fail with
 * PAGEWEAVE_DISK_ERROR. */
pageweave_status pw_disk_write(pw_disk_space *space, size_t offset, const void *source,
                               size_t size);

/* Reads any bytes that have been written. After a failure the target's bytes are undefined. */
pageweave_status pw_disk_read(const pw_disk_space *space, size_t offset, void *target, size_t size);

/* Gives the space that holds nothing back to the file system. */
void pw_disk_trim(void);

/* Why the last pw_disk_take failed, if it did. PAGEWEAVE_TURNED_OFF if there is no file. */
pageweave_refusal pw_disk_refusal(void);

/* Fills in the figures about the disk. */
void pw_disk_stats(pageweave_offload_stats *stats);
pageweave_status pw_disk_validate(void);
