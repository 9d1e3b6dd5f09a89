/* The one account of memory, which the error, the log and every binding give. */
#pragma once

#include "allocator/base/writer.h"

typedef struct {
    size_t bytes[PAGEWEAVE_KINDS];
    size_t total;
    size_t largest;  /* of a GPU: its largest live block */
    size_t declared; /* of the host: what the program keeps there itself */
} pw_account;

/* Hold no lock. */
pw_account pw_device_account(int ordinal);
pw_account pw_host_account(void);
pw_account pw_disk_account(void);

/* "weights 1.00 GiB, cache 8.00 MiB, free 2.00 GiB", without the kinds that have nothing. */
void pw_write_account(pw_writer *out, const size_t *bytes);
