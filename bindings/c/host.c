/* The public functions for host memory. */
#include "bindings/c/verbose.h"
#include "offload/host/pool.h"
#include "offload/residency/emptying.h"
#include "offload/residency/reclaim.h"
#include "offload/residency/watcher.h"

pageweave_status pageweave_host_allocate(void **pointer, size_t size) {
    *pointer = NULL;
    if (!size)
        return PAGEWEAVE_OK;
    PW_TRY(pw_host_allocate(PW_ANY_TIER, size, pointer));
    pw_start_reporting();
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_host_release(void *pointer) { return pw_host_release(pointer); }

pageweave_status pageweave_host_record_stream(void *pointer, int device, pageweave_stream stream) {
    return pw_host_record_stream(pointer, device, stream, false);
}

pageweave_status pageweave_host_record_transient_stream(void *pointer, int device,
                                                        pageweave_stream stream) {
    return pw_host_record_stream(pointer, device, stream, true);
}

pageweave_status pageweave_offload_empty_cache(void) {
    return pw_forked ? PAGEWEAVE_OK : pw_empty_unless_in_a_loop(pw_watcher_has_started());
}

pageweave_status pageweave_host_empty_cache(void) {
    if (pw_forked)
        return PAGEWEAVE_OK;
    PW_TRY(pw_reclaim_spare());
    return pw_host_empty();
}
