/* The tuned constants for parts. */
#pragma once

#include "allocator/base/units.h"

/* Irregular uses */
enum {
    /* A site's disorder is an average over about this many uses. It becomes irregular once the
     * first part of them are out of order, which takes three in a row, and regular again below the
     * second. */
    PW_DISORDER_MEMORY = 8,
    PW_IRREGULAR_PART = 4,
    PW_REGULAR_PART = 16,
    /* The mean gap between uses is an average over about this many. Earlier ones count as at most
     * so many times the latest. */
    PW_GAP_MEMORY = 4,
    PW_LONGEST_PAUSE = 16,
    /* What is used irregularly is ranked by its age, plus this part of its mean gap. A larger share
     * gains where popularity is stable, but loses more where a token reuses the last one's experts.
     */
    PW_RARITY_PART = 8,
};

/* Using a buffer by rows */
enum {
    /* It must cost at most this part of a whole transfer, since no compute hides it. */
    PW_ROWS_COST_PART = 2,
    /* Rows that are gathered on the host cross the link at this part of its rate. */
    PW_GATHER_RATE_PART = 8,
    /* A burst that leaves out less than this part of the buffer counts as a use of the whole. */
    PW_UNCOVERED_PART = 4,
    /* A burst is about to end when it is short of the one before by only this part. */
    PW_BURST_TOLERANCE_PART = 16,
    /* A gap of this part of the one before a burst ends that burst. */
    PW_BURST_GAP_PART = 4,
    /* A buffer is sparse from this many bursts on, so that the two lookups in the table of a tied
     * encoder and decoder do not make it so. One whole use, as by a prompt, leaves it sparse. */
    PW_SPARSE = 3,
    PW_SPARSENESS_OF_WHOLE = -2,
    PW_MOST_SPARSENESS = PW_SPARSE - PW_SPARSENESS_OF_WHOLE,
    /* A buffer that has cost as much by rows as it would whole comes back, if this part of the GPU
     * would still be free. */
    PW_ROOMY_PART = 8,
    /* Parts leave this part of the GPU to the operators' results, beside the block that they are
     * copied to. The size of that block is remembered for so many operators. */
    PW_PARTS_MARGIN_PART = 256,
    PW_TEMPORARY_MEMORY = 4096,
    /* A part that is evicted for a larger block takes up to this many pages of its neighbours
     * along, since scattered parts would free no whole page. */
    PW_SWEPT_PAGES = 8,
};

/* What the link carries during one call that queues a copy, and during one wait for an idle GPU. */
#define PW_COST_OF_A_COPY (64 * PW_KIB)
#define PW_COST_OF_A_WAIT (256 * PW_KIB)
