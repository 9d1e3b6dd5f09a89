/* Which copies have the RAM. Like policy.h, it is a pure function of the queues and the room.
 *
 * A copy is spare while its buffer is on the GPU too. It saves a write-back if the buffer is
 * evicted before it changes, and otherwise saves nothing. Copies that do not change are the ones to
 * go to the disk, since they are written there only once. */
#pragma once

#include "offload/residency/policy.h"

/* In bytes. */
typedef struct {
    size_t within_limit, to_spare; /* as in pw_ram_room */
    size_t to_clear;               /* beyond need, since copies are being demoted */
    bool has_disk;                 /* with room on it, as far as is known */
    bool is_short;                 /* a request is waiting for GPU memory */
} pw_host_room;

/* Whether a buffer that is to be written back should leave what RAM there is to others. */
bool pw_belongs_on_disk(const pw_queues *queues, const pw_entry *entry);

/* What should make way before it is written back: PW_DROP_COPY, PW_DEMOTE or nothing. */
pw_action pw_make_way(const pw_queues *queues, pw_host_room room, const pw_entry *entry);

/* An evicted buffer whose copy is in RAM, and has not been used for a period; or NULL. */
pw_entry *pw_next_unused(const pw_queues *queues);

/* Of the evicted buffers whose copies are in RAM, the one that is best demoted, or NULL. */
pw_entry *pw_next_to_demote(const pw_queues *queues, bool only_unchanging);

/* The next buffer that has a spare copy in RAM, from the oldest on, or NULL. `place` starts as
 * zeros. With `only_useless` it skips those whose copies may still save a write-back. */
pw_entry *pw_next_spare(const pw_queues *queues, pw_node *place, bool only_useless);
