/* Spaces in the disk tier's file, filled with bytes that a seed gives. */
#pragma once

#include <sys/stat.h>

#include "offload/host/disk.h"
#include "offload/host/disk_space.h"
#include "tests/c/support.h"

#define BLOCK PW_DISK_BLOCK
#define SLACK (256 * KIB) /* for the file system's own records */
#define CHUNK (512 * KIB)

extern const char *disk_folder;

void open_disk(const char *card, const char *options);
pw_disk_space *take_space(size_t size);
char *random_bytes(size_t size, uint64_t seed);
void fill_space(pw_disk_space *space, size_t size, uint64_t seed);
pw_disk_space *take_filled(size_t size, uint64_t seed);
void check_space(const pw_disk_space *space, size_t size, uint64_t seed);
/* This process's descriptor for a file in the folder, or -1. */
int disk_descriptor(void);
struct stat file_status(void);
size_t bytes_on_disk(void);
