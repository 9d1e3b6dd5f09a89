/* The options, fixed when the first block is allocated. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "allocator/base/report.h"

/* A size left to be worked out from the GPU or the machine. */
#define PW_AUTO SIZE_MAX

enum { PW_REUSE_AFTER_EVENTS, PW_REUSE_AFTER_SYNC };
enum { PW_OWN_POOL, PW_JEMALLOC_POOL };

typedef struct {
    size_t on;
    size_t milliseconds; /* between lines, or 0 for none */
} pw_verbosity;

typedef struct {
    size_t device_limit, headroom, page_size, pinned_limit, host_limit, overflow, ram;
    size_t disk_limit;
    int pinned_reuse, host_pool, offload;
    double memory_fraction; /* from PyTorch's key for it */
    bool vmm, stitch, host_pages, lean, poison;
    pw_verbosity verbose;
    char trace[PATH_MAX], report[PATH_MAX], disk[PATH_MAX];
} pw_options;

/* Reads the environment if pageweave_configure was never called. */
pageweave_status pw_options_fix(const pw_options **options);

/* Reading it does not fix the options. */
size_t pw_ram_option(void);

/* NULL until they are. */
const pw_options *pw_options_if_fixed(void);
