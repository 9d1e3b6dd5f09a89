/* Parts: stretches of a paged buffer that are cached on the GPU by themselves.
 *
 * A part always equals the buffer's host copy, so evicting it only frees its block. Each is queued
 * like a clean buffer, and the one policy ranks it. A buffer's parts do not overlap, and all go
 * when it becomes dirty. One that is evicted keeps its record, which remembers how often it is
 * used.
 *
 * The manager's lock guards all of this. Everything that reads a paged buffer's host copy is here.
 */
#pragma once

#include "offload/residency/manager.h"

typedef struct {
    pageweave_buffer queued; /* first, so that the policy's answer leads back to its part */
    pageweave_buffer *whole; /* NULL once it has been dropped, and only waits for its last user */
    pw_node by_offset, by_address;
    pw_stretch bytes; /* of the whole */
    void *block;      /* NULL while it is evicted */
    CUstream stream;  /* that its block belongs to */
    bool is_shared;   /* with other streams */
} pw_part;

/* Kernels choose their code by alignment, so bytes lie as far into a block as into their buffer. */
static inline size_t pw_block_size_for(pw_stretch bytes) {
    return bytes.start % PW_ALIGNMENT + bytes.size;
}

/* Where the buffer's first byte would be, if this block has these bytes. */
static inline uintptr_t pw_origin_of(const void *block, pw_stretch bytes) {
    return (uintptr_t)block - pw_round_down(bytes.start, PW_ALIGNMENT);
}

struct pageweave_window {
    pageweave_buffer *buffer; /* which counts it among its users */
    CUstream stream;
    uintptr_t origin;
    pw_part *part; /* it shows one of these two, or else the buffer's own memory */
    void *block;
    pageweave_rows written; /* none if it only reads */
    size_t offsets[];
};

/* Sets `found` to a part on the GPU that has these bytes, or to NULL. It is ready for `stream`, and
 * stays until pw_part_leave. */
pageweave_status pw_part_use(pageweave_buffer *buffer, pw_stretch bytes, CUstream stream,
                             pw_part **found);
void pw_part_leave(pw_part *part);

/* Each ends the lease of a part that the policy has named. The first returns its block. */
void *pw_part_evict(pw_part *part);
void pw_part_evict_with_neighbours(pw_part *part);

/* Frees the blocks that a failed transfer was filling, if that is now known to have stopped. */
void pw_release_abandoned(pageweave_buffer *buffer);

/* Frees its memory, and its record. */
void pw_window_discard(pageweave_window *window);

/* The rest need the buffer leased. All but the last two also need it evicted, and a scope open.
 */

/* Fills the block and makes it a part, in use by `stream`. A failure leaves the block the caller's.
 */
pageweave_status pw_part_add(pageweave_buffer *buffer, pw_stretch bytes, void *block,
                             CUstream stream, pw_part **added);

/* Copies these bytes to their offset from `origin`: from parts where it can, and the rest by a
 * transfer, which is left pending. The second joins it, on a permanent stream. */
pageweave_status pw_parts_restore(pageweave_buffer *buffer, pw_stretch bytes, uintptr_t origin,
                                  CUstream stream, unsigned flags);
pageweave_status pw_parts_fetch(pageweave_buffer *buffer, pw_stretch bytes, uintptr_t origin,
                                CUstream stream);

/* If a window's changes have not reached the host, tries that again. It must succeed before the
 * host copy is read. */
pageweave_status pw_write_unwritten(pageweave_buffer *buffer);

/* Drops those that overlap these bytes, except for `kept`. */
void pw_parts_drop(pageweave_buffer *buffer, pw_stretch bytes, const pw_part *kept);

/* Before the host copy is freed. */
void pw_parts_drop_all(pageweave_buffer *buffer);
