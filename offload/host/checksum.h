/* A checksum against accidents, not against attackers. A change within one 8-byte word always
 * changes it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The data is aligned to 8 bytes, and its size is a multiple of 64. */
uint64_t pw_checksum(const void *data, size_t size);
