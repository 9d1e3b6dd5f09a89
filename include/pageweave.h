/* pageweave: a CUDA caching allocator that remaps pages, and a pinned host pool.
 *
 * Every function may be called from any thread, needs no set-up call and leaves the
 * caller's CUDA context as it was. None may be called while a stream is being captured. */
#ifndef PAGEWEAVE_H
#define PAGEWEAVE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PAGEWEAVE_API __attribute__((visibility("default")))

/* The same type as cudaStream_t and CUstream, so that no CUDA header is needed. */
typedef struct CUstream_st *pageweave_stream;

typedef enum {
    PAGEWEAVE_OK = 0,
    PAGEWEAVE_OUT_OF_DEVICE_MEMORY,
    PAGEWEAVE_OUT_OF_HOST_MEMORY,
    PAGEWEAVE_INVALID_ARGUMENT,
    PAGEWEAVE_DRIVER_ERROR,
} pageweave_status;

PAGEWEAVE_API const char *pageweave_version(void);

/* Why this thread's last failed call failed. Valid until the thread's next call. */
PAGEWEAVE_API const char *pageweave_last_error(void);

/* Applies `options` ("key:value,...") on top of PAGEWEAVE_CONF. A mistake changes nothing.
 * Options are fixed once memory has been allocated. PyTorch's own keys are skipped, and
 * listed in `torch_options` if that is not NULL; strlen(options) + 1 bytes hold them. */
PAGEWEAVE_API pageweave_status pageweave_configure(const char *options, char *torch_options,
                                                   size_t capacity);

/* Device memory
 *
 * A block belongs to the stream it was allocated on, and may be freed while that stream
 * still uses it. Use on any other stream needs pageweave_record_stream before the free. */

/* These two have the signatures of CUDAPluggableAllocator. Size 0 and failure give NULL.
 * A pointer that is not a live block aborts the process, naming it. */
PAGEWEAVE_API void *pageweave_malloc(size_t size, int device, pageweave_stream stream);
PAGEWEAVE_API void pageweave_free(void *pointer, size_t size, int device, pageweave_stream stream);

/* Promises that the stream is never destroyed, which saves recording an event at each free. */
#define PAGEWEAVE_PERMANENT_STREAM 1U

PAGEWEAVE_API pageweave_status pageweave_allocate(void **pointer, size_t size, int device,
                                                  pageweave_stream stream, unsigned flags);
PAGEWEAVE_API pageweave_status pageweave_release(void *pointer);

/* Keeps the block from reuse until `stream` has done all it was given before the free. */
PAGEWEAVE_API pageweave_status pageweave_record_stream(void *pointer, int stream_device,
                                                       pageweave_stream stream);

typedef struct {
    size_t requested, size; /* size is rounded up to 512 */
    int device;
    pageweave_stream stream;
} pageweave_block_info;

/* Describes a live block. Pass sizeof the struct, whose fields are only ever appended. */
PAGEWEAVE_API pageweave_status pageweave_describe(const void *pointer, pageweave_block_info *info,
                                                  size_t size);

/* Waits for every device in use, then gives all wholly free pages back to the driver. */
PAGEWEAVE_API pageweave_status pageweave_empty_cache(void);

/* Lets `peer` reach all present and future blocks of `device`. */
PAGEWEAVE_API pageweave_status pageweave_enable_peer(int device, int peer);

/* Caps growth at a share of the card, within device_limit. */
PAGEWEAVE_API pageweave_status pageweave_set_memory_fraction(int device, double fraction);

/* The largest block that would leave headroom free. */
PAGEWEAVE_API pageweave_status pageweave_largest_block(int device, size_t *size);

/* Host memory
 *
 * Pinned while pinned_limit and the driver allow, and pageable beyond that. */

PAGEWEAVE_API pageweave_status pageweave_host_allocate(void **pointer, size_t size);
PAGEWEAVE_API pageweave_status pageweave_host_release(void *pointer);

/* Call for each stream that copies to or from the block, before releasing it. */
PAGEWEAVE_API pageweave_status pageweave_host_record_stream(void *pointer, int device,
                                                            pageweave_stream stream);

/* Gives back every chunk that holds no live block and no unfinished copy. */
PAGEWEAVE_API pageweave_status pageweave_host_empty_cache(void);

/* Statistics. Fields are only ever appended; pass sizeof the struct. */

typedef struct {
    int64_t current, peak, added, removed;
} pageweave_counter;

/* Blocks under 1 MiB are small. */
enum { PAGEWEAVE_ALL, PAGEWEAVE_SMALL, PAGEWEAVE_LARGE, PAGEWEAVE_CLASSES };

typedef struct {
    pageweave_counter blocks[PAGEWEAVE_CLASSES];
    pageweave_counter requested_bytes[PAGEWEAVE_CLASSES];
    pageweave_counter allocated_bytes[PAGEWEAVE_CLASSES]; /* rounded up to 512 */
    /* Active: allocated, or freed and waiting for a recorded stream. */
    pageweave_counter active_blocks[PAGEWEAVE_CLASSES];
    pageweave_counter active_bytes[PAGEWEAVE_CLASSES];
    pageweave_counter held_bytes[PAGEWEAVE_CLASSES]; /* from the driver; small is in slabs */
    pageweave_counter handles;                       /* pages, or segments without remapping */
    pageweave_counter views;                         /* in use or cached */
    int64_t stitched_blocks, map_calls, unmap_calls;
    int64_t synchronizations, retries, failures;
    int64_t page_size, stitching;
} pageweave_device_stats;

typedef struct {
    pageweave_counter blocks, live_bytes;
    pageweave_counter pinned_chunks, pinned_bytes, pageable_bytes;
    int64_t pageable_blocks, refused_pins, waits;
    int64_t pinned_limit;
} pageweave_host_stats;

#define PAGEWEAVE_RESET_PEAKS 1U
#define PAGEWEAVE_RESET_TOTALS 2U

/* A device that has not been used reads as zeros. */
PAGEWEAVE_API void pageweave_get_device_stats(int device, pageweave_device_stats *stats,
                                              size_t size);
PAGEWEAVE_API void pageweave_reset_device_stats(int device, unsigned what);
PAGEWEAVE_API void pageweave_get_host_stats(pageweave_host_stats *stats, size_t size);
PAGEWEAVE_API void pageweave_reset_host_stats(unsigned what);

/* All statistics as JSON. Returns the full length, as snprintf does. */
PAGEWEAVE_API size_t pageweave_stats_json(char *buffer, size_t capacity);

/* Recounts every heap and the host pool; the last error names the first mismatch. */
PAGEWEAVE_API pageweave_status pageweave_validate(void);

#ifdef __cplusplus
}
#endif

#endif
