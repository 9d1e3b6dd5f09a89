#include "offload/residency/emptying.h"

#include "allocator/device.h"
#include "offload/residency/reclaim.h"
#include "offload/residency/tuning.h"

/* The calls to empty the cache. */
typedef struct {
    int64_t written; /* the store's count of bytes ever added, at the last call */
    int64_t fetched; /* likewise */
    size_t live;     /* the job's data, then */
    unsigned repeats;
    unsigned ticks_left; /* until a call that was put off is carried out, or 0 */
} requests;

static pw_mutex lock = PW_MUTEX(PW_RANK_EMPTYING);
static requests asked;

bool pw_emptying_is_due(pageweave_offload_stats store) {
    pw_lock(&lock);
    if (store.stored_bytes.added != asked.written)
        asked.ticks_left = 0;
    bool is_due = asked.ticks_left && !--asked.ticks_left;
    pw_unlock(&lock);
    return is_due;
}

static size_t live_bytes(void) {
    size_t live = 0;
    for (pageweave_manager *each = NULL; (each = pw_manager_after(each));) {
        pw_lock(&each->lock);
        live += pw_lazily_evicted(&each->queues);
        pw_unlock(&each->lock);
    }
    for (int ordinal = 0; pw_device_next(&ordinal);)
        live += pw_device_allocated(ordinal - 1);
    return live;
}

/* Many scripts empty the cache at every step. Pinning a step's memory anew can take longer than the
 * step, so from the third call on, a job that goes on with the same data keeps it, unless the
 * calls are far apart. */
pageweave_status pw_empty_unless_in_a_loop(bool can_put_off) {
    pageweave_offload_stats store = pw_store_stats();
    pw_host_copy_stats(&store);
    size_t live = live_bytes(), reserved = pw_reserved_in(store);
    pw_lock(&lock);
    bool goes_on =
        live >= pw_less_a_part(asked.live, PW_SAME_DATA_PART) &&
        live >= reserved / PW_LEAST_LIVE_PART &&
        (size_t)(store.bytes_to_device - asked.fetched) <= PW_FETCHES_IN_A_LOOP * reserved;
    unsigned repeats = goes_on ? asked.repeats + 1 : 1;
    bool waits = can_put_off && repeats > PW_CALLS_BEFORE_A_LOOP;
    asked = (requests){store.stored_bytes.added, store.bytes_to_device, live,
                       reserved ? repeats : 0, waits ? PW_TICKS_OF_PAUSE : 0};
    pw_unlock(&lock);
    return waits ? PAGEWEAVE_OK : pw_reclaim_spare();
}
