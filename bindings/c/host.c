/* The public functions for host memory. */
#include "bindings/c/verbose.h"
#include "offload/copy/store.h"
#include "offload/host/pool.h"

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

pageweave_status pageweave_host_empty_cache(void) {
    if (pw_forked)
        return PAGEWEAVE_OK;
    PW_TRY(pw_store_trim());
    return pw_host_empty();
}
