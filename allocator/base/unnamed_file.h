/* A file on a disk that has no name, that only its owner can read, and whose data bypasses the page
 * cache. The kernel frees its space when the last descriptor closes, however the process ends. */
#pragma once

#include "allocator/base/report.h"

/* Fails with PAGEWEAVE_DISK_ERROR, and says what is wrong with the folder. */
pageweave_status pw_open_unnamed_file(const char *folder, int *descriptor);
