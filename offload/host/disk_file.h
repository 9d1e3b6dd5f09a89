/* The system calls on the disk tier's one file. Positions, sizes and memory are all aligned to
 * PW_DISK_SECTOR, as direct I/O demands. */
#pragma once

#include <stdbool.h>

#include "allocator/base/report.h"
#include "allocator/base/units.h"

#define PW_DISK_SECTOR (4 * PW_KIB)

/* The folder's name must last. A forked child finds the file closed, and cannot open another. */
pageweave_status pw_disk_file_open(const char *folder);
bool pw_disk_file_is_open(void);
const char *pw_disk_file_folder(void);

typedef struct {
    size_t total, free;
} pw_file_system_size;

pw_file_system_size pw_disk_file_system_size(void);

/* RLIMIT_FSIZE. The kernel answers a reservation or a write past it with SIGXFSZ. */
size_t pw_disk_file_size_limit(void);

/* Returns 0 or an errno. A failure leaves nothing of the stretch reserved. */
int pw_disk_file_reserve(pw_stretch stretch);
bool pw_disk_file_release(pw_stretch stretch);

pageweave_status pw_disk_file_write(pw_stretch stretch, char *source);
pageweave_status pw_disk_file_read(pw_stretch stretch, char *target);

int64_t pw_disk_file_bytes_written(void);
int64_t pw_disk_file_bytes_read(void);
