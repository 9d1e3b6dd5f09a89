/* Paged storages for tests, with a known word in every 512 bytes. */
#pragma once

#include "tests/c/support.h"

enum { MOST_PAGED = 64 };

typedef struct {
    pageweave_buffer *buffer; /* NULL while dormant */
    uint64_t *words;          /* NULL while evicted, unless the address has escaped */
    size_t size;
    uint64_t mark;
    uint8_t *edits;    /* how often each 512 bytes have been written as part of a row, or NULL */
    unsigned exposure; /* what it asks for as it wakes */
    void *promised;    /* a reserved address, or NULL */
} paged;

extern paged pageds[MOST_PAGED];
extern pageweave_manager *pager;
extern pageweave_owner pager_owner; /* a test may change it before the pager is opened */
extern bool refuses_to_pause;
extern int open_pauses;

pageweave_status open_pager(void);

/* Why the owner last failed to allocate. It becomes the thread's last error again. */
pageweave_status recall_allocation_failure(void);

/* Allocates and fills one. It stays dormant if the card has never been short. */
pageweave_status make_paged(paged *made, size_t size, CUstream stream);

/* One operator, whose kernel checks the words, and changes them if it writes or exposes. */
pageweave_status use_paged(paged *used, uint64_t site, CUstream stream, unsigned flags);

/* One operator on rows that start at multiples of 512, served as the library chooses, and whole if
 * that fails. With BY_INDICES it first asks without the offsets. A write changes only those rows.
 */
#define BY_INDICES (1U << 20)
pageweave_status use_rows(paged *used, pageweave_rows rows, CUstream stream, unsigned flags);
extern pageweave_extent_of_use last_extent;

/* Lets the library place it first, as an owner does before it hands an address out. */
pageweave_status escape_paged(paged *used, unsigned flags);

/* A kernel that nobody announces. */
void touch_paged(paged *used, bool writes, CUstream stream);

void discard_paged(paged *used);

/* A request that cannot be met, even once all that can move has been evicted. */
void squeeze(void);

/* Starts a GPU and opens the pager. Something small stays, so that no request for the whole GPU can
 * succeed. */
void start_paging(const char *card, const char *options);

/* Operators that use no buffer. */
void idle(size_t operators);

enum { READS = 0, SPACING = 12 };

void make_many(size_t count, size_t size);

typedef struct {
    int64_t in, out, late;
} traffic;

traffic traffic_since(pageweave_offload_stats before);

/* Uses the first buffers in order, with SPACING operators after each. */
traffic cycle(size_t count, unsigned flags);
