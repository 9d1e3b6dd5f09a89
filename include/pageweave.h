/* pageweave: a CUDA caching allocator that remaps pages, a pinned host pool, and offload.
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
    PAGEWEAVE_DISK_ERROR,
} pageweave_status;

PAGEWEAVE_API const char *pageweave_version(void);

/* Rises whenever this header changes. CHANGELOG.md says which changes need a program to be rebuilt.
 * The first release lacks the function. */
#define PAGEWEAVE_ABI_VERSION 11
PAGEWEAVE_API int pageweave_abi_version(void);

/* Why this thread's last failed call failed. Valid until the thread's next call. */
PAGEWEAVE_API const char *pageweave_last_error(void);

/* Applies `options` ("key:value,...") on top of PAGEWEAVE_CONF. A mistake changes nothing.
 * Options are fixed once memory has been allocated. PyTorch's own keys are accepted, and
 * listed in `torch_options` if that is not NULL; strlen(options) + 1 bytes hold them. */
PAGEWEAVE_API pageweave_status pageweave_configure(const char *options, char *torch_options,
                                                   size_t capacity);

typedef enum {
    PAGEWEAVE_OFFLOAD_OFF,
    PAGEWEAVE_OFFLOAD_ASKED,
    PAGEWEAVE_OFFLOAD_CHECKPOINTS,
    PAGEWEAVE_OFFLOAD_AUTO,
    PAGEWEAVE_OFFLOAD_ALL,
} pageweave_offload_mode;

/* The offload option, for a binding to act on. Reading it does not fix the options. */
PAGEWEAVE_API pageweave_status pageweave_get_offload_mode(pageweave_offload_mode *mode);

/* The lean option, likewise. */
PAGEWEAVE_API pageweave_status pageweave_get_lean(int *on);

/* Whether the trace option is set, likewise. If so, a binding marks the end of each training step.
 * A mark does nothing unless a trace is being written. */
PAGEWEAVE_API pageweave_status pageweave_get_tracing(int *on);
PAGEWEAVE_API void pageweave_mark_step(void);

/* The report option, which is for the binding to write, and verbose's interval. Each is empty or 0
 * if it is not set. PATH_MAX bytes hold the path. */
PAGEWEAVE_API pageweave_status pageweave_get_report(char *path, size_t capacity);
PAGEWEAVE_API pageweave_status pageweave_get_log_interval(size_t *milliseconds);

/* What memory is used for. A block has one of the first six kinds. */
typedef enum {
    PAGEWEAVE_WEIGHTS,
    PAGEWEAVE_GRADIENTS,
    PAGEWEAVE_OPTIMIZER_STATE,
    PAGEWEAVE_ACTIVATIONS,
    PAGEWEAVE_KV_CACHE,
    PAGEWEAVE_TEMPORARIES,
    PAGEWEAVE_CACHE,   /* reserved by pageweave, and free or only a spare copy */
    PAGEWEAVE_RUNTIME, /* the rest of this process: CUDA, other allocators, the interpreter */
    PAGEWEAVE_OTHER_PROCESSES,
    PAGEWEAVE_UNUSED,
    PAGEWEAVE_KINDS
} pageweave_kind;

/* GPU memory
 *
 * A block belongs to the stream it was allocated on, and may be freed while that stream
 * still uses it. Use on any other stream needs pageweave_record_stream before the free. */

/* These two have the signatures of CUDAPluggableAllocator. Size 0 and failure give NULL, but
 * when PyTorch is the caller a failure raises its error, since it would make a null tensor.
 * A pointer that is not a live block aborts the process, naming it. */
PAGEWEAVE_API void *pageweave_malloc(size_t size, int device, pageweave_stream stream);
PAGEWEAVE_API void pageweave_free(void *pointer, size_t size, int device, pageweave_stream stream);

/* Gives the function for that allocator's set_record_stream_fn. Until it has been asked for,
 * PyTorch cannot report other streams, so each of its frees waits for the GPU. */
typedef void (*pageweave_stream_recorder)(void *pointer, pageweave_stream stream);
PAGEWEAVE_API pageweave_stream_recorder pageweave_get_stream_recorder(void);

/* Promises that the stream is never destroyed. Any other may be destroyed before its blocks are
 * freed, so what it frees reaches other streams later, and before driver 525 itself too. */
#define PAGEWEAVE_PERMANENT_STREAM 1U
/* Fails, with no message, rather than use headroom, spill or overflow. */
#define PAGEWEAVE_OPTIONAL 2U
/* Made by a forward pass that records gradients. It only informs the account. */
#define PAGEWEAVE_ACTIVATION 4U
/* On whole pages that it shares with no other block, where pages can be mapped. It is slow. */
#define PAGEWEAVE_OWN_PAGES 8U

PAGEWEAVE_API pageweave_status pageweave_allocate(void **pointer, size_t size, int device,
                                                  pageweave_stream stream, unsigned flags);
PAGEWEAVE_API pageweave_status pageweave_release(void *pointer);

/* Keeps the block from reuse until `stream` has done all it was given before the free. The first
 * needs the stream to live until the free. The second does not, but may cost a synchronisation. */
PAGEWEAVE_API pageweave_status pageweave_record_stream(void *pointer, int stream_device,
                                                       pageweave_stream stream);
PAGEWEAVE_API pageweave_status pageweave_record_transient_stream(void *pointer, int stream_device,
                                                                 pageweave_stream stream);

typedef struct {
    size_t requested, size; /* size is rounded up to 512 */
    int device;
    pageweave_stream stream;
    int overflowed; /* it is mapped host memory */
    int64_t serial; /* counts the GPU's blocks from 1; 0 if overflowed */
    pageweave_kind kind;
} pageweave_block_info;

/* Describes a live block. Pass sizeof the struct, whose fields are only ever appended. */
PAGEWEAVE_API pageweave_status pageweave_describe(const void *pointer, pageweave_block_info *info,
                                                  size_t size);

/* For tools that check pointers. Returns whether the address is one that pageweave keeps for blocks
 * on a GPU, and sets `block` to the start of the live block around it, or to NULL. Unless the
 * address is near the start of a block, it takes time for each live block. */
PAGEWEAVE_API int pageweave_find_block(const void *address, void **block);

typedef enum { PAGEWEAVE_FREE, PAGEWEAVE_LIVE, PAGEWEAVE_WAITING } pageweave_extent_state;

typedef struct {
    uintptr_t address;
    size_t size, requested;
    pageweave_stream stream;
    pageweave_extent_state state; /* waiting: freed, but a recorded stream still uses it */
    int small;                    /* in a slab */
} pageweave_extent;

/* Lists, in no order, extents whose sizes add up to the memory reserved. A stitched block is listed
 * at its own address. Returns how many there are, which may be more than `capacity`. */
PAGEWEAVE_API size_t pageweave_list_extents(int device, pageweave_extent *extents, size_t capacity);

/* What the library asks of a binding once the GPU is full, on the requesting thread and with no
 * lock held. Either may be NULL. */
typedef struct {
    /* Gives back to the driver what other allocators have cached. Nonzero if there was any. */
    int (*free_cached)(int device);
    /* Nonzero if the caller will catch a failure and ask for less. Such a request never overflows,
     * and its failure does not count as a shortage. */
    int (*is_trial)(void);
} pageweave_binding;

/* Call before the first allocation. Pass sizeof the struct. */
PAGEWEAVE_API void pageweave_set_binding(const pageweave_binding *binding, size_t size);

/* Why one way to find memory did not work. */
typedef enum {
    PAGEWEAVE_NOT_REFUSED, /* it works, or was not tried */
    PAGEWEAVE_TURNED_OFF,
    PAGEWEAVE_UNSUPPORTED, /* by the GPU or its driver */
    PAGEWEAVE_OVER_BUDGET,
    PAGEWEAVE_OVER_PINNED_LIMIT,
    PAGEWEAVE_PIN_REFUSED,  /* by the driver */
    PAGEWEAVE_THREADS_BUSY, /* another thread never stopped running */
    PAGEWEAVE_DISK_FULL     /* the file system is, below disk_limit */
} pageweave_refusal;

/* The facts of a request that failed for lack of GPU memory. Sizes are in bytes. */
typedef struct {
    int device, is_capturing;
    pageweave_offload_mode offload;
    int host_was_full; /* offload has reached host_limit */
    pageweave_refusal remapping, overflow, host_pages;
    int knows_own_share; /* or else the GPU's runtime is counted among other processes */
    size_t gpu[PAGEWEAVE_KINDS], host[PAGEWEAVE_KINDS]; /* the account */
    size_t size;                                        /* of the request, up to 2^60 */
    size_t capacity; /* 0 if the GPU has no room for a context, and then most others are 0 too */
    size_t limit;    /* from device_limit and the memory fraction */
    size_t usable;   /* what pageweave could have of the GPU, headroom aside */
    size_t reserved, allocated, reserved_elsewhere, largest_block, slab_size;
    size_t replacements, grown_size; /* of one block by ever larger ones; the newest of those */
    size_t ram, ranks;               /* the host's, and the processes that share it */
    size_t labelled_on_host;         /* by pageweave_label_host */
    size_t host_limit, pinned_limit;
    size_t host_limit_option, pinned_limit_option, overflow_option; /* SIZE_MAX for auto */
    size_t overflowed, all_overflowed; /* of this GPU; of all, if overflow was tried */
    size_t escaped;                    /* on the GPU, and unable to move */
    const char *takers[3];             /* who took the addresses of most of that, or NULL */
    size_t taken[3];
    char other_processes[512]; /* "python (pid 12, 3.00 GiB), ...", largest first */
    size_t free_on[64];        /* each GPU, where NVML can tell */
    pageweave_refusal disk_refusal;
    size_t disk[PAGEWEAVE_KINDS];         /* the account */
    size_t disk_limit, disk_limit_option; /* the second is SIZE_MAX for auto */
    const char *disk_folder;              /* NULL if the disk is turned off */
} pageweave_shortage;

/* Describes this thread's last shortage in pageweave_allocate, pageweave_malloc or
 * pageweave_buffer_place, and fails if there was none. The amounts are read now, so that a binding
 * can label its blocks first. Pass sizeof the struct, whose fields are only ever appended. */
PAGEWEAVE_API pageweave_status pageweave_get_shortage(pageweave_shortage *shortage, size_t size);

/* Waits for every GPU in use, then gives all wholly free pages back to the driver. */
PAGEWEAVE_API pageweave_status pageweave_empty_cache(void);

/* Lets `peer` reach all present and future blocks of `device`. */
PAGEWEAVE_API pageweave_status pageweave_enable_peer(int device, int peer);

/* Caps growth at a share of the GPU, within device_limit. It starts as the options'
 * per_process_memory_fraction, or 1. */
PAGEWEAVE_API pageweave_status pageweave_set_memory_fraction(int device, double fraction);
PAGEWEAVE_API pageweave_status pageweave_get_memory_fraction(int device, double *fraction);

/* For another allocator under the same limit. Counts what that one now holds against the limit,
 * and gives the share of the GPU that it may hold in all: 1 where nothing limits it. */
PAGEWEAVE_API pageweave_status pageweave_divide_limit(int device, size_t held_elsewhere,
                                                      double *fraction);

/* The largest block that would leave headroom free. */
PAGEWEAVE_API pageweave_status pageweave_largest_block(int device, size_t *size);

/* The bytes that a caller who can work in tiles should plan on: what is free, cached or not, within
 * the limits. Under offload:all other tensors make way, so it is at least half of the capacity. */
PAGEWEAVE_API pageweave_status pageweave_working_room(int device, size_t *room);

/* Sharing with other processes of the same user
 *
 * The block stays where it is. Its owner keeps it live for as long as others have it mapped, and
 * orders their work against its own. */

typedef struct {
    char bytes[64];
} pageweave_ticket;

typedef struct {
    size_t offset; /* of the block in its first page, or in its plain allocation */
    size_t page_size;
    size_t pages; /* 0, and no ticket, in a plain allocation: give that to cuIpcGetMemHandle */
    pageweave_ticket ticket;
} pageweave_export_info;

/* Pass sizeof the struct. A block that has overflowed cannot be exported. */
PAGEWEAVE_API pageweave_status pageweave_export(const void *pointer, pageweave_export_info *info,
                                                size_t size);

/* For a receiver without pageweave: a descriptor for each page of an exported block, which stays
 * open until the block is freed. Those past a quarter of the limit on open files are -1. */
PAGEWEAVE_API pageweave_status pageweave_export_descriptors(const void *pointer, int *descriptors,
                                                            size_t count);

/* Tells a ticket from a CUDA IPC handle, which has the same size. */
PAGEWEAVE_API int pageweave_is_ticket(const pageweave_ticket *ticket);

PAGEWEAVE_API pageweave_status pageweave_import(void **pointer, const pageweave_ticket *ticket,
                                                int device);

/* Waits for the GPU and its peers first. */
PAGEWEAVE_API pageweave_status pageweave_close_import(void *pointer);

/* Host memory
 *
 * Pinned while pinned_limit and the driver allow, and pageable beyond that. */

PAGEWEAVE_API pageweave_status pageweave_host_allocate(void **pointer, size_t size);
PAGEWEAVE_API pageweave_status pageweave_host_release(void *pointer);

/* Call for each stream that copies to or from the block, before releasing it. The two differ as
 * those for GPU memory do. */
PAGEWEAVE_API pageweave_status pageweave_host_record_stream(void *pointer, int device,
                                                            pageweave_stream stream);
PAGEWEAVE_API pageweave_status pageweave_host_record_transient_stream(void *pointer, int device,
                                                                      pageweave_stream stream);

/* Whether the driver would let this process pin that much in all, or 0 until a GPU is in use. To
 * find out, it pins up to 3 GiB and gives it back. */
PAGEWEAVE_API int pageweave_host_can_pin(size_t size);

/* Drops the copies of buffers that are on the GPU too. Then it gives back the host memory and the
 * disk space that hold no live block, no buffer and no unfinished copy. */
PAGEWEAVE_API pageweave_status pageweave_host_empty_cache(void);

/* The same for offload's memory alone, for a program that may call it at every step. If the memory
 * has had to be taken again after each call, it is given back only once the program pauses. */
PAGEWEAVE_API pageweave_status pageweave_offload_empty_cache(void);

/* Offload
 *
 * A buffer is GPU data that may wait on the host. It lies in a storage of its owner's, in memory
 * from any allocator. A residency manager holds one owner's buffers on one GPU, decides what moves
 * when, and has the owner swap the memory. Data moves only while it is idle, which means that
 * nothing but the owner refers to it. Calls on one buffer may overlap, except for its close.
 *
 * The manager learns when a buffer is needed next in one of two ways: the owner saves it for a
 * backward pass, or announces each access. A buffer of which it has heard neither stays on the GPU.
 *
 * `flags` may have PAGEWEAVE_PERMANENT_STREAM. Without it, the stream is touched only by that call.
 */

/* A smaller tensor is not worth a buffer: in the cost model, the calls that move it cost more than
 * its copy does. The function is for languages that cannot read this header. */
#define PAGEWEAVE_SMALLEST_MOVED ((size_t)64 << 10)
PAGEWEAVE_API size_t pageweave_smallest_moved(void);

typedef struct pageweave_manager pageweave_manager;
typedef struct pageweave_buffer pageweave_buffer;

/* A memory is the owner's handle on one allocation. The library holds no lock in any call. */
typedef struct {
    /* These four have the buffer to themselves. They may neither block nor call a manager. */

    /* Where the data lies, or NULL if it cannot move. */
    void *(*locate)(void *storage, int only_if_idle);
    /* Gives the storage this memory. Returns a memory to free, or NULL. */
    void *(*attach)(void *storage, void *memory);
    /* Takes the memory of an idle storage, and returns NULL for any other. The library sets
     * `even_if_in_use` only to take back memory that it has not filled. */
    void *(*detach)(void *storage, int even_if_in_use);
    /* As pageweave_record_stream, on the storage's memory. Returns 0 if that fails. */
    int (*record_stream)(void *storage, pageweave_stream stream, unsigned flags);

    /* These may run any code. The first returns NULL if there is no room. */
    void *(*allocate)(size_t size, int device, pageweave_stream stream, unsigned flags);
    void (*free)(void *memory);

    /* The memory is pageweave's, so a request that the GPU cannot serve may evict buffers. */
    int answers_shortages;

    /* The rest may run any code, and may be NULL. */

    /* Called at the first shortage, perhaps by several threads, so that an owner can put off
     * opening its buffers until then. The library then waits for the GPU once. */
    void (*wake)(int device);
    /* A memory for a block that the library has allocated. pageweave_buffer_place needs it. */
    void *(*adopt)(void *block);
    /* No other thread may use an escaped address while the pages behind it are replaced, so the
     * library first waits until all of them sleep. The first function brings them to a stop, as by
     * taking Python's lock. It returns 0 if no pages may be replaced now. */
    int (*pause_threads)(void);
    void (*resume_threads)(void);
} pageweave_owner;

/* A manager lasts as long as the process. The first pins the staging ring. Pass sizeof the struct:
 * an owner that was built against another header is refused. */
PAGEWEAVE_API pageweave_status pageweave_manager_open(pageweave_manager **manager, int device,
                                                      const pageweave_owner *owner, size_t size);

/* Has the write-backs of all but PAGEWEAVE_MOVE_WHEN_NEEDED buffers finish, in stream order, and
 * evicts those buffers. */
PAGEWEAVE_API pageweave_status pageweave_manager_flush(pageweave_manager *manager,
                                                       pageweave_stream stream);

/* Tells the manager that the program has queued an operator since a flush. PAGEWEAVE_MOVE_NOW
 * buffers that have become idle are written back, and evicted once enough is queued to hide that.
 */
PAGEWEAVE_API pageweave_status pageweave_manager_advance(pageweave_manager *manager,
                                                         pageweave_stream stream);

/* Stands for any stream that is not permanent, or not known. Its work is waited for by
 * synchronising the GPU. */
#define PAGEWEAVE_UNKNOWN_STREAM ((pageweave_stream)UINTPTR_MAX)

/* Tells every manager that a thread leaves one permanent stream for another. Buffers then move only
 * after the work of those, which covers uses that nobody announces. NULL is the default stream, and
 * either may be PAGEWEAVE_UNKNOWN_STREAM. */
PAGEWEAVE_API pageweave_status pageweave_switch_stream(int device, pageweave_stream from,
                                                       pageweave_stream to);

PAGEWEAVE_API pageweave_status pageweave_buffer_open(pageweave_buffer **buffer,
                                                     pageweave_manager *manager, size_t size,
                                                     void *storage);

/* Afterwards the storage's memory may be freed, unless this fails: a transfer may then still be
 * using it. It waits for the GPU only if the driver fails, or if the buffer has been restored and
 * PAGEWEAVE_UNKNOWN_STREAM may be at work. */
PAGEWEAVE_API pageweave_status pageweave_buffer_close(pageweave_buffer *buffer);

typedef enum {
    /* Written back when it is first idle after the next flush, and evicted at the one that follows.
     */
    PAGEWEAVE_MOVE_NOW,
    PAGEWEAVE_MOVE_WHEN_IDLE,  /* as soon as nothing else refers to it */
    PAGEWEAVE_MOVE_WHEN_NEEDED /* when idle, and only if the GPU is short of memory */
} pageweave_urgency;

typedef struct {
    pageweave_urgency urgency;
    /* Buffers are expected back in the reverse order of their last saves. Consecutive saves of
     * equal rank are wanted together. */
    uint64_t rank;
    unsigned flags; /* 0, or the one below */
} pageweave_save;

#define PAGEWEAVE_RECOMPUTED 2U /* saved during backward, which starts no new step */

/* Notes that the data, which `stream` uses now, will be acquired later. Past host_limit and
 * disk_limit it stays on the GPU. Each save, even one that fails, is ended by a call to the second.
 */
PAGEWEAVE_API pageweave_status pageweave_buffer_save(pageweave_buffer *buffer, pageweave_save save,
                                                     pageweave_stream stream, unsigned flags);
PAGEWEAVE_API void pageweave_buffer_forget(pageweave_buffer *buffer);

/* Makes the data ready for `stream`, which may write to it, and keeps it in the storage until the
 * release. */
PAGEWEAVE_API pageweave_status pageweave_buffer_acquire(pageweave_buffer *buffer,
                                                        pageweave_stream stream, unsigned flags);
PAGEWEAVE_API pageweave_status pageweave_buffer_release(pageweave_buffer *buffer,
                                                        pageweave_stream stream, unsigned flags);

/* Paging
 *
 * The owner announces every use of a buffer, in place of saving it, and the manager learns their
 * order. The owner must answer shortages. A `site` is any number that is the same whenever the
 * program is at the same place. */

/* The manager's clock counts these. */
PAGEWEAVE_API void pageweave_manager_begin_operator(pageweave_manager *manager, uint64_t site);

#define PAGEWEAVE_WRITES 16U
/* Code that announces nothing gets the address, which stays valid from then on. If the GPU is short
 * and the driver allows it, host pages take the place of the GPU's. A stream that is being captured
 * implies this flag. */
#define PAGEWEAVE_ESCAPES 32U
/* The same, but the buffer stays on the GPU. */
#define PAGEWEAVE_WIRES 64U
/* Some stream is being captured, so the call may neither evict nor wait for the GPU. */
#define PAGEWEAVE_CAPTURING 128U
/* A use outside the program's routine, such as saving a model. Nothing is learned from it. */
#define PAGEWEAVE_IN_PASSING 256U

/* Makes the data ready for `stream`. After a success it stays so until the second is called. On a
 * stream that is not permanent, access it again once the work is queued: nothing later is covered.
 */
PAGEWEAVE_API pageweave_status pageweave_buffer_access(pageweave_buffer *buffer, uint64_t site,
                                                       pageweave_stream stream, unsigned flags);
PAGEWEAVE_API void pageweave_buffer_leave(pageweave_buffer *buffer);

/* An address with nothing behind it, at which a buffer can be placed later. It is the caller's
 * alone until it is released. It fails where pages cannot be mapped. A fresh one has never had
 * memory, so it equals no pointer that a program has kept. */
PAGEWEAVE_API pageweave_status pageweave_address_reserve(void **address, size_t size, int device,
                                                         int *is_fresh);
PAGEWEAVE_API void pageweave_address_release(void *address, int device);

/* Moves the data to a reserved address, if it is not there. With NULL, call it before the address
 * escapes: it moves the data only if another place suits that better. With PAGEWEAVE_CAPTURING it
 * moves only what is evicted. `flags` may also have PAGEWEAVE_WIRES. The buffer stays paged. */
PAGEWEAVE_API pageweave_status pageweave_buffer_place(pageweave_buffer *buffer, void *address,
                                                      pageweave_stream stream, unsigned flags);

/* Says who took the address, for the out-of-memory error. The text must outlast the buffer. */
PAGEWEAVE_API void pageweave_buffer_name_taker(pageweave_buffer *buffer, const char *taker);

/* Nobody has the address any more, so the buffer is paged again. It waits for the GPU. */
PAGEWEAVE_API pageweave_status pageweave_buffer_end_escape(pageweave_buffer *buffer);

/* Paging parts of a buffer
 *
 * An operator that uses only some rows of a buffer needs only those on the GPU. Rows of
 * PAGEWEAVE_SMALLEST_MOVED or more stay there as parts, which are evicted one by one. These calls
 * need a stream that is permanent or the default one, and not being captured. */

typedef struct {
    const size_t *offsets; /* into the buffer, in any order. They may repeat */
    size_t count, size;
} pageweave_rows;

typedef enum {
    PAGEWEAVE_WHOLE,    /* access the buffer as usual */
    PAGEWEAVE_IN_PLACE, /* it is on the GPU, so access it with PAGEWEAVE_IN_PASSING */
    PAGEWEAVE_BY_ROWS   /* read the rows, or open a window on them */
} pageweave_extent_of_use;

/* The rows will be read side by side, with no window. */
#define PAGEWEAVE_SIDE_BY_SIDE 512U

/* Says how an operator had best get at these rows of a buffer that has been accessed before. Unless
 * the answer is the whole, it notes the use. If the offsets are still indices on the GPU, pass NULL
 * for them, and their number at most: it weighs the wait for them too. `flags` may have
 * PAGEWEAVE_WRITES, PAGEWEAVE_SIDE_BY_SIDE and PAGEWEAVE_IN_PASSING. */
PAGEWEAVE_API pageweave_extent_of_use pageweave_buffer_choose(pageweave_buffer *buffer,
                                                              uint64_t site, pageweave_rows rows,
                                                              unsigned flags);

/* Copies the rows side by side into GPU memory, in the order of `stream`. After any failure of this
 * or the next, the buffer can still be accessed whole. */
PAGEWEAVE_API pageweave_status pageweave_buffer_read_rows(pageweave_buffer *buffer,
                                                          pageweave_rows rows, void *target,
                                                          pageweave_stream stream);

/* A window shows the `size` bytes from `start` on to kernels on `stream`, each at `origin` plus its
 * offset in the buffer. Only the rows, which lie among those bytes, have their values. With
 * PAGEWEAVE_WRITES the rows may be changed, and no other use of the buffer may overlap the window.
 * Close it once the kernels are queued. */
typedef struct pageweave_window pageweave_window;

PAGEWEAVE_API pageweave_status pageweave_window_open(pageweave_window **window, void **origin,
                                                     pageweave_buffer *buffer, size_t start,
                                                     size_t size, pageweave_rows rows,
                                                     pageweave_stream stream, unsigned flags);
PAGEWEAVE_API void pageweave_window_close(pageweave_window *window);

/* Starts the prefetches and write-backs that are due. Call it after an operator's accesses. */
PAGEWEAVE_API pageweave_status pageweave_manager_plan(pageweave_manager *manager,
                                                      pageweave_stream stream, unsigned flags);

/* How many bytes one operator should take at most, where its work can be divided. */
PAGEWEAVE_API size_t pageweave_manager_portion(pageweave_manager *manager);

/* Evicts all that it can from a GPU that has been short, and gives the pages to the driver. It is
 * for an allocator that cannot ask when it needs them, such as a graph's during a capture. */
PAGEWEAVE_API pageweave_status pageweave_manager_yield(pageweave_manager *manager);

/* For a caller that can be no owner: a copy on the host, with no policy and no overlap. Each of the
 * first two runs in the order of `stream`. Past host_limit and disk_limit the first fails with
 * PAGEWEAVE_OUT_OF_HOST_MEMORY. Calls on one copy must not overlap. */
typedef struct pageweave_host_copy pageweave_host_copy;

PAGEWEAVE_API pageweave_status pageweave_write_back(pageweave_host_copy **copy, const void *source,
                                                    size_t size, int device,
                                                    pageweave_stream stream);
PAGEWEAVE_API pageweave_status pageweave_restore(pageweave_host_copy *copy, void *target,
                                                 pageweave_stream stream);
PAGEWEAVE_API void pageweave_discard(pageweave_host_copy *copy);

/* Statistics. Fields are only ever appended; pass sizeof the struct. */

typedef struct {
    int64_t current, peak, added, removed;
} pageweave_counter;

/* Blocks up to 1 MiB are small. */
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
    pageweave_counter views;                         /* stitched mappings, in use or cached */
    int64_t stitched_blocks, map_calls, unmap_calls;
    int64_t synchronizations, retries, failures;
    int64_t page_size, stitching;
    pageweave_counter overflow_blocks, overflow_bytes; /* counted in none of the above */
    int64_t last_serial;
    pageweave_counter host_page_bytes; /* host memory behind addresses that have escaped */
} pageweave_device_stats;

typedef struct {
    pageweave_counter blocks, live_bytes;
    pageweave_counter pinned_chunks, pinned_bytes, pageable_bytes;
    int64_t pageable_blocks, refused_pins, waits;
    int64_t pinned_limit, jemalloc;
} pageweave_host_stats;

typedef struct {
    pageweave_counter stored_bytes;                 /* of buffers, on the host */
    pageweave_counter pinned_bytes, pageable_bytes; /* reserved for them, out of the host pool */
    int64_t ring_bytes, host_limit;
    int64_t bytes_to_host, bytes_to_device;
    int64_t staged_bytes;         /* of both, the part that went to or from pageable memory */
    int64_t late_fetches;         /* acquisitions that found nothing prefetched */
    int64_t refused_sends;        /* write-backs for which the host had no room */
    int64_t stalled_nanoseconds;  /* that callers waited for the copying threads */
    pageweave_counter disk_bytes; /* of buffers, on the disk. They are not among stored_bytes */
    int64_t disk_limit;           /* 0 if the disk is turned off */
    int64_t bytes_to_disk, bytes_from_disk;
    int64_t dropped_bytes; /* of spare copies, whose buffers were on the GPU too */
} pageweave_offload_stats;

#define PAGEWEAVE_RESET_PEAKS 1U
#define PAGEWEAVE_RESET_TOTALS 2U

/* A GPU that has not been used reads as zeros. */
PAGEWEAVE_API void pageweave_get_device_stats(int device, pageweave_device_stats *stats,
                                              size_t size);
PAGEWEAVE_API void pageweave_reset_device_stats(int device, unsigned what);
PAGEWEAVE_API void pageweave_get_host_stats(pageweave_host_stats *stats, size_t size);
PAGEWEAVE_API void pageweave_reset_host_stats(unsigned what);
PAGEWEAVE_API void pageweave_get_offload_stats(pageweave_offload_stats *stats, size_t size);

/* All statistics as JSON. Returns the full length, as snprintf does. */
PAGEWEAVE_API size_t pageweave_stats_json(char *buffer, size_t capacity);

/* The account: where the memory went */

/* Says what a live block is for, in place of temporaries or activations. The second is for a buffer
 * that pages, and lasts through its moves. */
PAGEWEAVE_API pageweave_status pageweave_label(const void *pointer, pageweave_kind kind);
PAGEWEAVE_API pageweave_status pageweave_buffer_label(pageweave_buffer *buffer,
                                                      pageweave_kind kind);

/* The bytes of one kind that the program keeps on the host itself, and how many of those it got
 * from pageweave_host_allocate. It replaces the last figures for that kind. */
PAGEWEAVE_API pageweave_status pageweave_label_host(pageweave_kind kind, size_t bytes,
                                                    size_t pooled);

#define PAGEWEAVE_HOST (-1)
#define PAGEWEAVE_DISK (-2)

/* Bytes by kind, on a GPU, PAGEWEAVE_HOST or PAGEWEAVE_DISK. Pass PAGEWEAVE_KINDS as the count. The
 * disk's add up to disk_limit. A GPU's add up to its capacity, or to 0 if it has not been used.
 * Where NVML cannot tell this process from others, the runtime is counted among those. It takes
 * time for each live block. */
PAGEWEAVE_API void pageweave_get_account(int place, size_t *bytes, size_t count);

/* The error's words for a kind. NULL if there is no such kind. */
PAGEWEAVE_API const char *pageweave_kind_name(pageweave_kind kind);

/* One line on standard error: the accounts, and offload's traffic and stalls since the last. */
PAGEWEAVE_API void pageweave_log_account(void);

/* Says that a binding writes the report, and calls pageweave_log_account at verbose's interval in
 * place of the library's own thread. Call it before the first allocation. */
PAGEWEAVE_API void pageweave_take_over_reporting(void);

/* Names the spans in which the library queues a copy or keeps its caller waiting. Spans nest, on
 * the caller's thread. Neither function may block or call the library. Call this once. */
PAGEWEAVE_API void pageweave_set_profiler(void *(*begin)(const char *name),
                                          void (*end)(void *span));

/* Recounts every heap, manager and pool; the last error names the first mismatch. */
PAGEWEAVE_API pageweave_status pageweave_validate(void);

#ifdef __cplusplus
}
#endif

#endif
