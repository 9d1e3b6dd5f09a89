/* The GPU allocator's state, and its vocabulary.
 *
 * page     One physical allocation, the unit of remapping.
 * heap     One reservation in which each page is mapped once and stays put.
 * zone     A part of the heap's addresses, which grows from its own start. Any block may use a
 *          hole in any zone; they differ in what makes them grow.
 * gap      Heap addresses with no page behind them.
 * hole     Free heap bytes. It belongs to the stream that freed it, which may reuse it at once,
 *          and becomes common once that stream is known to have got past the free.
 * mapping  A stitched mapping: whole pages from several holes, mapped again side by side.
 * slab     A heap block that is carved into small blocks.
 * segment  A plain driver allocation, which stands in for the heap where nothing can be mapped.
 *          If mapping fails in mid-run, the heap keeps the pages that it has and only shrinks.
 * slack    Pages reserved beyond what stitching would need, because they save driver calls.
 * home     Addresses that stay valid while the memory behind them migrates between the GPU and the
 *          host. That memory is one driver allocation, its backing.
 * vacant   Said of a live block's heap addresses once their pages have been given back, because
 *          the block's home has other memory.
 * epoch    The GPU's count of frees. A stream has settled an epoch when all that it was given
 *          before that free has finished.
 *
 * pw_device.lock guards all of it. Functions outside device.h and blocks.h expect it held, and
 * those that call the driver expect the context entered. */
#pragma once

#include "allocator/base/counter.h"
#include "allocator/base/directory.h"
#include "allocator/base/options.h"
#include "allocator/base/pending.h"
#include "allocator/base/ranges.h"
#include "allocator/base/table.h"

#define PW_SMALL_LIMIT PW_MIB
#define PW_SLAB_SIZE (2 * PW_MIB)
#define PW_FIRST_TINY_SLAB_SIZE (256 * PW_KIB)

typedef struct {
    pw_event *event;
    uint64_t epoch; /* settled once the event has passed */
} pw_fence;

typedef enum {
    PW_PERMANENT,
    PW_PER_THREAD, /* usable from its own thread alone */
    PW_TRANSIENT,  /* usable only during a request that names it: it may be gone by the free */
    PW_ANONYMOUS,  /* all transient streams with this handle, which the driver cannot tell apart */
} pw_stream_kind;

/* Tiny blocks are never evicted. Among blocks that are, a few of them would keep every slab from
 * emptying. So would the losses and metrics that a script keeps, among tiny activations. Where
 * offload answers a full GPU, each of the three therefore has slabs of its own. */
typedef enum { PW_COMMON_SLAB, PW_TINY_SLAB, PW_SCALAR_SLAB, PW_SLAB_KINDS } pw_slab_kind;

typedef struct pw_stream {
    CUstream handle;
    pw_stream_kind kind;
    uint64_t identity; /* of a transient stream, or the number of a thread; otherwise 0 */
    pw_holes holes, slab_holes[PW_SLAB_KINDS];
    size_t slab_counts[PW_SLAB_KINDS];
    size_t largest_miss; /* the largest block that fitted none of its holes */
    uint64_t last_epoch, settled;
    pw_fence fences[2];
    size_t references; /* from blocks and mappings */
    struct pw_stream *next;
} pw_stream;

typedef struct {
    size_t first, count;
} pw_run;

#define PW_NO_PAGE UINT32_MAX
enum { PW_REMEMBERED_MISSES = 256, PW_SIZE_BITS = 4096, PW_CACHE_LINE = 64 };

/* Consecutive pages at consecutive positions of a mapping. */
typedef struct {
    uint32_t position, first, count;
} pw_mapped_run;

/* No page is in a mapping twice. One block at a time uses it, at any offset. */
typedef struct pw_mapping {
    uintptr_t address;
    size_t address_pages, mapped_pages;
    pw_mapped_run *runs; /* in order of position */
    size_t run_count;
    bool busy, frozen;
    bool broken;        /* by a driver failure: it has no runs, and is dropped if idle */
    size_t tenant_size; /* of its last block */
    pw_stream *stream;  /* with epoch: the last free */
    uint64_t epoch;
    struct pw_mapping *newer, *older;
    uint32_t pages[]; /* what is mapped at each position */
} pw_mapping;

typedef struct pw_block {
    pw_uses uses; /* first, so that a queued pw_uses leads back to its block */
    uintptr_t address;
    struct pw_block *next_live;
    size_t requested, size;
    pw_stream *stream;
    uint64_t epoch;
    int64_t serial;
    pageweave_kind kind;
    pw_slab_kind slab_kind; /* of a slab */
    pw_range *pieces;       /* NULL if it lies outside the heap, in its home */
    pw_mapping *mapping;
    bool exported;
    bool stays;     /* of a slab: when it is empty */
    bool wired;     /* it keeps its home on the GPU */
    size_t on_host; /* bytes, which count as neither allocated nor active */
    struct pw_home *home;
    struct pw_block *next_in_home;
} pw_block;

typedef struct {
    pw_block **chains;
    size_t chain_count, count;
} pw_live;

typedef struct {
    CUmemGenericAllocationHandle handle;
    uint32_t exported_blocks;
    int descriptor; /* open only while it has any */
    bool created, mapped, has_descriptor;
    bool marked; /* only during a trim, or while a mapping is planned */
} pw_page;

typedef struct {
    pw_page page; /* as large as its home */
    bool on_host;
} pw_backing;

typedef struct pw_home {
    pw_node by_address; /* first, so that it leads back to its home */
    pw_node by_use;
    uintptr_t start;
    size_t size;
    pw_range *range;    /* NULL if the addresses are the whole pages of a heap block */
    pw_backing backing; /* such a home has none until it first migrates */
    pw_block *blocks;
    size_t filled; /* the bytes that have been reserved, none of them twice */
    size_t references, wired;
    uint64_t migrated; /* when it last did, by the clock of uses */
    bool is_migrating; /* its memory is one thread's business, which may not have the lock */
    bool was_fresh, has_had_memory;
    bool needs_repair; /* the driver failed, and left it unmapped or read-only */
} pw_home;

/* Blocks share a home only with others that are meant for the same place. */
typedef enum { PW_FOR_GPU, PW_FOR_HOST, PW_FOR_LATER, PW_HOME_USES } pw_home_use;

/* A home that may have room for more blocks of this size. Size 0 stands for all small ones. */
typedef struct {
    size_t size;
    pw_home *home; /* NULL once it is closed */
} pw_shared_home;

enum { PW_SHARED_HOMES = 16 };

typedef enum { PW_UNPROBED, PW_WORKS, PW_DOES_NOT_WORK } pw_probed;

typedef struct {
    /* Addresses that have never had memory are kept apart. No program can have a pointer to one,
     * left from a block that has since been freed. */
    pw_holes fresh, spare;
    size_t spoiled_bytes; /* that were fresh, and have come back as spare */
    pw_node *by_address;
    pw_node *on_gpu, *on_host; /* those that could migrate, by last use */
    size_t movable_bytes;      /* in the first of the two */
    uint64_t clock;
    pw_shared_home shared[PW_HOME_USES][PW_SHARED_HOMES];
    pw_block *leaving; /* freed blocks, whose memory can be unmapped once the GPU is done with it */
    bool has_leftovers;
    _Atomic pw_probed host_pages;
} pw_homes;

typedef struct pw_segment {
    pw_range *first;
    size_t size;
    struct pw_segment *next;
} pw_segment;

/* Pages of another process. */
typedef struct {
    uintptr_t address;
    size_t size, mapped, page_size;
} pw_import;

/* Whole free pages, and a range at or before the first of them. */
typedef struct {
    pw_run pages;
    pw_range *from;
} pw_free_run;

/* A tensor that keeps being replaced by a larger one, as one grown by concatenation is. */
typedef struct {
    const pw_block *newest, *replaced; /* while live */
    size_t replacements;
} pw_growth;

/* In pages. */
typedef struct {
    size_t needed;   /* the most that had to be reserved, given stitching */
    size_t in_place; /* the most that would have been, had a block not been stitched */
    size_t plateau;  /* what was needed when that last rose by a hundredth */
    size_t stitched; /* since then */
    size_t skipped_bytes;
    bool has_margin; /* a repeating job has been given one */
} pw_slack;

typedef enum {
    PW_LASTING_ZONE, /* for small blocks that may outlive the large ones around them */
    PW_SERIES_ZONE,  /* for every other version of a tensor that keeps growing */
    PW_MAIN_ZONE,
    PW_ZONES
} pw_zone;

typedef enum { PW_SEGMENTS, PW_MAPPING, PW_STITCHING } pw_ability;

/* What every request writes is kept together, and off the lines that it only reads, since each line
 * that is written has to move when another thread takes the lock. */
typedef struct { /* NOLINT(clang-analyzer-optin.performance.Padding) */
    _Alignas(PW_CACHE_LINE) pw_mutex lock;

    _Alignas(PW_CACHE_LINE) pw_free_list ranges;
    pw_free_list blocks;
    pw_live live;
    uint64_t clock;
    pw_growth growth;
    size_t recent_peak; /* of allocated bytes, since it was last taken */
    pageweave_device_stats stats;
    pw_pending pending;
    uint64_t next_trim, trim_interval;

    _Alignas(PW_CACHE_LINE) pw_context *context;
    const pw_options *options;
    pw_ability ability;
    bool exportable; /* whether pages can be handed to other processes */
    size_t granularity, page_size, total, limit, headroom;
    double fraction;
    size_t reserved_elsewhere; /* by another allocator under the same limit */
    uint64_t peers;            /* a bit for each other GPU with access */

    pw_range *heap;
    pw_page *pages;
    size_t page_count;
    pw_holes gaps, common;
    pw_directory directory;          /* of the streams' holes and the common ones */
    uintptr_t zone_starts[PW_ZONES]; /* the first is 0; all are, if the heap is undivided */
    bool stranded_pages;             /* the driver would not take back some page in a gap */
    pw_segment *segments;

    pw_free_run *free_runs; /* the last survey, by address; room for page_count */
    size_t free_run_count;

    pw_mapping *newest_mapping, *oldest_mapping;
    size_t mapping_pages; /* mapped in them */
    uint64_t misses[PW_REMEMBERED_MISSES], miss_count;
    pw_slack slack;
    uint64_t freed_sizes[PW_SIZE_BITS / 64]; /* a bit for the hash of each */

    pw_stream *streams;
    uint64_t settled;

    pw_table imports;

    size_t ceiling; /* reserving more than this eats into headroom */

    pw_homes homes;
} pw_device;

static inline size_t pw_reserved(const pw_device *device) {
    return (size_t)device->stats.held_bytes[PAGEWEAVE_ALL].current;
}

static inline void pw_set_fraction(pw_device *device, double fraction) {
    device->fraction = fraction;
    device->limit =
        pw_min((size_t)(fraction * (double)device->total), device->options->device_limit);
}

static inline size_t pw_room_under_limit(const pw_device *device) {
    return pw_saturating_sub(device->limit, pw_reserved(device) + device->reserved_elsewhere);
}

static inline size_t pw_active(const pw_device *device) {
    return (size_t)device->stats.active_bytes[PAGEWEAVE_ALL].current;
}

static inline size_t pw_allocated(const pw_device *device) {
    return (size_t)device->stats.allocated_bytes[PAGEWEAVE_ALL].current;
}

static inline size_t pw_reserved_pages(const pw_device *device) {
    return (size_t)device->stats.handles.current;
}

static inline pw_zone pw_zone_of(const pw_device *device, uintptr_t address) {
    return (pw_zone)((address >= device->zone_starts[PW_SERIES_ZONE]) +
                     (address >= device->zone_starts[PW_MAIN_ZONE]));
}

static inline size_t pw_pages_for(const pw_device *device, size_t bytes) {
    return (bytes + device->page_size - 1) / device->page_size;
}

static inline uintptr_t pw_page_address(const pw_device *device, size_t page) {
    return device->heap->start + page * device->page_size;
}

/* The pages that lie wholly between two heap addresses. */
static inline pw_run pw_whole_pages(const pw_device *device, uintptr_t start, uintptr_t end) {
    size_t first = pw_pages_for(device, start - device->heap->start);
    return (pw_run){first,
                    pw_saturating_sub((end - device->heap->start) / device->page_size, first)};
}

/* The kinds that a block can have. */
enum { PW_TENSOR_KINDS = PAGEWEAVE_TEMPORARIES + 1 };

static inline pageweave_kind pw_kind_of_request(unsigned flags) {
    return flags & PAGEWEAVE_ACTIVATION ? PAGEWEAVE_ACTIVATIONS : PAGEWEAVE_TEMPORARIES;
}

static inline size_t pw_backed_size(const pw_block *block) { return block->size - block->on_host; }

static inline const pw_block *pw_slab_of(const pw_block *block) {
    return block->pieces ? block->pieces->span : NULL;
}

static inline size_t pw_free_in_slabs(const pw_stream *stream) {
    size_t bytes = 0;
    for (pw_slab_kind kind = 0; kind < PW_SLAB_KINDS; kind++)
        bytes += stream->slab_holes[kind].bytes;
    return bytes;
}

static inline int pw_size_class(const pw_block *block) {
    return block->size <= PW_SMALL_LIMIT ? PAGEWEAVE_SMALL : PAGEWEAVE_LARGE;
}
