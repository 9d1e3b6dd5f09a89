/* The policy's tuned constants. They come from the simulator's cost model, and none has been tuned
 * on a GPU. A name that ends in PART is a divisor. */
#pragma once

#include "allocator/base/units.h"

/* Prediction */
enum {
    /* How many operators ahead a buffer is prefetched at most. A model's layer has about 100. */
    PW_HORIZON = 192,
    /* A buffer is prefetched this part of its absence early, which adds as much to the traffic. */
    PW_LEAD_PART = 128,
    /* With less lead, a copy would have no operator to hide behind. */
    PW_LEAST_LEAD = 2,
    /* A gap that differs from the period by less than this part of it counts as one period. */
    PW_PERIOD_TOLERANCE_PART = 8,
    /* How often the driver is asked for its free memory, in a job that has no steps to go by. */
    PW_ROUNDS_UNTIL_STALE = 256,
    /* Before a capture, the caller may run this many operators before it takes the room. */
    PW_QUIET_OPERATORS = 64,
};

/* Replacement */
enum {
    /* This part of the GPU may be in flight each way. More adds traffic and no overlap. */
    PW_WINDOW_PART = 32,
    /* A victim of a better size may be needed sooner than the farthest, by this part. */
    PW_FIT_TOLERANCE_PART = 8,
    /* To free fewer bytes, a clean victim may be needed sooner by this part. Each step back adds to
     * the traffic, so the search is short. It ends at a victim that is too large by less than the
     * last part of a window. */
    PW_CLOSE_FIT_PART = 32,
    PW_CLOSE_FIT_WALK = 16,
    PW_SPARE_PART = 32,
    /* A victim that is not yet clean counts as nearer by this part. It crosses the link twice, but
     * the two directions work at once. */
    PW_DIRTY_PENALTY_PART = 8,
    /* One whose spare copy was useless counts as this many times as near, and is not written ahead.
     * The victims then stay the same from step to step, where they would drift, and need ever more
     * RAM. */
    PW_STAYING_DIVISOR = 4,
    /* An age counts as less by this part. In a job that repeats itself, the oldest buffer with no
     * prediction is one period old and needed next, so it must lose to one needed a period from
     * now. */
    PW_AGE_PENALTY_PART = 8,
    /* Scattered victims are not taken from this many eighths of the ages, the oldest, which a job
     * that repeats itself needs first. */
    PW_SPARED_EIGHTHS = 3,
    /* A write-back in flight stands in for a better victim only if its use is at least this part as
     * far. Otherwise what was written ahead of a burst would leave just before its use. */
    PW_STAND_IN_PART = 2,
    /* A use that is this many horizons away is far: it is worth an early write-back, and a prefetch
       for it was a mistake. */
    PW_FAR_HORIZONS = 2,
    /* A prefetch displaces only what is needed this many times as late, and a gap later still, or
     * the two buffers would keep changing places. */
    PW_DISPLACEMENT_FACTOR = 2,
    PW_DISPLACEMENT_GAP = 16,
    /* A buffer that was found in use is asked about again after a multiple, or a part, of the time
       for which it has been so. A lazy one is in no hurry: others can go in its place, and a
       shortage wakes it. */
    PW_LAZY_BACKOFF = 3,
    PW_EAGER_BACKOFF_PART = 2,
    /* No decision looks at more buffers of one queue, which bounds its time. */
    PW_LONGEST_WALK = 64,
};

/* Bursts of evictions, as when one large tensor is made */
enum {
    /* Evictions within this many operators make one burst. */
    PW_BURST_OPERATORS = 16,
    /* Its write-backs are spread over this part of the period, so that no long queue forms. */
    PW_BURST_LEAD_PART = 4,
    /* At most this part of the GPU is written ahead of it. A job's first steps have larger bursts
     * than the rest, and each byte that is written needs pinned memory. */
    PW_BURST_PART = 8,
    /* Only the largest burst is foreseen. For the others, this part of it is always written ahead,
     * up to a window. */
    PW_LESSER_BURST_PART = 4,
};

/* A victim that is too large by less than this wastes no page. */
#define PW_LEAST_SPARE (2 * PW_MIB)

/* Prefetches leave backward a window of room for its gradients, but at most this much. */
#define PW_LARGEST_MARGIN (256 * PW_MIB)

/* Eager buffers may have this much in flight each way. Each costs GPU memory that the user asked to
 * have freed, and more buys no overlap. */
#define PW_EAGER_WINDOW (128 * PW_MIB)
enum { PW_EAGER_WINDOW_BUFFERS = 4 };

/* An eager write-back is given some operators to hide behind before a stream waits for it. The link
 * carries about 128 KiB while the host launches one, and the GPU passes over a tensor some 32 times
 * while it crosses the link once. */
#define PW_HIDDEN_BY_A_LAUNCH (128 * PW_KIB)
enum { PW_HIDING_OPERATORS = 32 };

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
    /* A part is expected back in time once so many gaps in a row have been equal, to within the
     * second part. By age, parts that are used in a cycle would each go just before their use. */
    PW_EQUAL_GAPS = 3,
    PW_GAP_TOLERANCE_PART = 16,
};

/* Using a buffer by rows */
enum {
    /* It must cost at most this part of a whole transfer, since no compute hides it. */
    PW_ROWS_COST_PART = 2,
    /* Rows that are gathered on the host cross the link at this part of its rate. */
    PW_GATHER_RATE_PART = 8,
    /* A visit that leaves out less than this part of the buffer counts as a use of the whole. */
    PW_UNCOVERED_PART = 4,
    /* A visit is about to end when it is short of the one before by only this part. */
    PW_VISIT_TOLERANCE_PART = 16,
    /* A visit ends once other buffers have been used that would fill this part of the GPU. */
    PW_VISIT_GAP_PART = 2,
    /* A loop over small rows waits at each, and usually goes on. So from the second on they count
     * this many times, which has the whole fetched sooner. */
    PW_LOOP_FACTOR = 4,
    /* A buffer is sparse after this many visits more than usually come between its whole uses, as
     * the lookups in a table that is also the model's head do. No more than the second count as
     * usual. */
    PW_SPARSE_VISITS = 3,
    PW_MOST_USUAL_VISITS = 4,
    /* Once so many prompts in a row have used a sparse buffer whole, the history predicts them. */
    PW_PROMPTS_TO_LEARN = 3,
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

/* Host memory */
enum {
    /* Spare copies are reviewed after each such part of the period, and at most this often. */
    PW_REVIEW_PART = 8,
    PW_SHORTEST_REVIEW = 64,
    /* The longest period counts once nothing longer has been seen for this part of it, and for a
       horizon. */
    PW_SETTLED_PART = 2,
    /* Buffers that are used once a period, as in decoding, are all equally good victims. Their
     * spare copies stay this many periods longer, while the policy finds a set that fits closely.
     */
    PW_PERIODS_TO_CHOOSE = 4,
    /* A spare copy that was missed is kept this many times as long the next time. */
    PW_PATIENCE_FACTOR = 2,
    /* The store shrinks by at least this part, which is about a slab. */
    PW_RECLAIM_STEP_PART = 64,
    /* Once copies have to be demoted, up to this part of host_limit is cleared for data that
     * changes, of which a job's later steps write more than its first. Promotions leave as much
     * free. */
    PW_CHANGING_PART = 8,
    /* The disk is far slower than the link, and must go on reading while the job uses what lies in
     * RAM. So with data on it, prefetches have more windows, a longer lead and a farther horizon.
     */
    PW_DISK_WINDOWS = 4,
    PW_DISK_LEAD_PART = 16,
    PW_DISK_HORIZON = 8 * PW_HORIZON,
    /* A process can fill some 500 MB in one tick of the watcher. */
    PW_TICK_MILLISECONDS = 50,
    PW_TICKS_OF_REST = 100,
    /* A job has paused once it has written nothing back for this long. */
    PW_TICKS_OF_PAUSE = 40,
    /* So many calls to empty the cache are obeyed at once. The job goes on with the same data if
     * that has shrunk by less than the first part, and is at least the second part of the store. */
    PW_CALLS_BEFORE_A_LOOP = 2,
    PW_SAME_DATA_PART = 8,
    PW_LEAST_LIVE_PART = 32,
    /* Pinning the store anew is small beside fetching it this many times between two calls. */
    PW_FETCHES_IN_A_LOOP = 64,
};

/* A shortage of RAM has got worse if it has grown by this much. */
#define PW_WORSENING (32 * PW_MIB)

/* Escaped buffers */
enum {
    /* A migration stops the whole process, so its two thresholds lie far apart. Escaped data comes
     * to the GPU while it has less than the first part of it, and leaves when less than the second
     * part remains for everything else. */
    PW_ESCAPED_PART = 2,
    PW_UNCROWDED_PART = 4,
    /* In operators: the least time before a migration is undone or tried again. */
    PW_SHORTEST_LULL = 1024,
    /* This part of the GPU may be stuck at the ends of escaped blocks before others leave the heap.
     * A young block is likely to die soon, so it stays for longer. Its age is in allocations. */
    PW_STUCK_PART = 16,
    PW_STUCK_PART_IF_YOUNG = 4,
    PW_YOUNG = 64,
};

static inline size_t pw_window(size_t capacity) { return capacity / PW_WINDOW_PART; }

static inline size_t pw_less_a_part(size_t whole, size_t part) { return whole - whole / part; }
