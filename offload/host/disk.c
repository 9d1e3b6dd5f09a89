/* Hands out the file's space, within disk_limit.
 *
 * The file is one endless span. Each of its blocks is taken, or spare (reserved in the file system
 * but holding nothing), or unreserved. A space may be any number of pieces, so every spare block
 * can be used, and the file grows only when all of them together are too few. */
#include "offload/host/disk.h"

#include "allocator/base/counter.h"
#include "allocator/base/lock.h"
#include "allocator/base/options.h"
#include "offload/host/disk_file.h"
#include "offload/host/disk_space.h"

#define SPAN_BYTES PW_LARGEST_REQUEST

/* A reservation waits for the transfers in flight, so small spaces share one. The free space is
 * read before each, so processes that grow at once overdraw it by at most this much each. */
#define GROWTH_STEP (64 * PW_MIB)

static pw_mutex lock = PW_MUTEX(PW_RANK_DISK);
static pw_free_list records;
static pw_holes spare, unreserved;
static pw_range *span;
static size_t limit, taken;
static size_t left_free; /* of the file system. It is 0 if the user chose the limit */
static pageweave_counter stored;
static pageweave_refusal refusal;

static size_t whole_blocks(size_t bytes) { return pw_round_down(bytes, PW_DISK_BLOCK); }

static pageweave_status open_file(const pw_options *options) {
    if (!pw_ranges_reserve(&records, 1))
        return PW_NO_METADATA();
    PW_TRY(pw_disk_file_open(options->disk));
    span = pw_span_open(&records, &unreserved, 0, SPAN_BYTES, NULL);
    limit = options->disk_limit;
    if (limit == PW_AUTO) {
        pw_file_system_size system = pw_disk_file_system_size();
        left_free = system.total / 10;
        limit = whole_blocks(pw_saturating_sub(system.free, left_free));
    }
    return PAGEWEAVE_OK;
}

pageweave_status pw_disk_open(void) {
    const pw_options *options = NULL;
    PW_TRY(pw_options_fix(&options));
    if (!options->disk[0])
        return PAGEWEAVE_OK;
    pw_lock(&lock);
    pageweave_status status = pw_disk_is_on() ? PAGEWEAVE_OK : open_file(options);
    pw_unlock(&lock);
    return status;
}

bool pw_disk_is_on(void) { return pw_disk_file_is_open(); }

static pageweave_status refuse(pageweave_refusal kind, size_t size, const char *reason) {
    refusal = kind;
    return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY,
                   "no room for %s on the disk: %s (%s in use, disk_limit is %s, disk:%s)",
                   PW_SIZE(size), reason, PW_SIZE(taken), PW_SIZE(limit), pw_disk_file_folder());
}

/* Makes some more blocks spare, on the way to `needed` bytes of them. */
static pageweave_status grow(size_t needed) {
    size_t free_space = pw_disk_file_system_size().free;
    size_t room = whole_blocks(pw_saturating_sub(free_space, left_free));
    if (needed - spare.bytes > room)
        return refuse(PAGEWEAVE_DISK_FULL, needed,
                      left_free ? "the file system is full but for the tenth that is left free"
                                : "the file system is full");
    /* The smallest, so that the gaps which trimming left are filled before the file lengthens. */
    pw_range *gap = pw_holes_fit(&unreserved, 0);
    size_t allowed = whole_blocks(pw_saturating_sub(pw_disk_file_size_limit(), gap->start));
    if (!allowed)
        return refuse(PAGEWEAVE_DISK_FULL, needed, "the file is as large as `ulimit -f` allows");
    room = pw_min(pw_min(room, allowed), whole_blocks(limit) - taken - spare.bytes);
    pw_stretch step = {gap->start, pw_min(pw_min(room, gap->size), GROWTH_STEP)};
    if (!pw_ranges_reserve(&records, 1))
        return PW_NO_METADATA();
    int error = pw_disk_file_reserve(step);
    if (error)
        return refuse(PAGEWEAVE_DISK_FULL, needed, strerror(error));
    pw_holes_give(&records, &spare, pw_holes_carve(&records, gap, step.start, step.size), 0);
    return PAGEWEAVE_OK;
}

static pageweave_status take(size_t size, pw_disk_space **space) {
    refusal = PAGEWEAVE_NOT_REFUSED;
    if (size > whole_blocks(limit) - taken)
        return refuse(PAGEWEAVE_OVER_BUDGET, size,
                      left_free ? "that is over disk_limit, which by default leaves a tenth of the "
                                  "file system free"
                                : "that is over disk_limit");
    size_t needed = pw_round_up(size, PW_DISK_BLOCK);
    while (spare.bytes < needed)
        PW_TRY(grow(needed));
    if (!pw_ranges_reserve(&records, 1) ||
        !(*space = calloc(1, sizeof **space + needed / PW_DISK_BLOCK * sizeof(uint64_t))))
        return PW_NO_METADATA();
    (*space)->size = size;
    (*space)->pieces = pw_holes_carve_pieces(&records, &spare, needed);
    taken += needed;
    pw_count_up(&stored, size);
    return PAGEWEAVE_OK;
}

pageweave_status pw_disk_take(size_t size, pw_disk_space **space) {
    *space = NULL;
    if (!pw_disk_is_on())
        return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "no folder is named by the option disk");
    pw_lock(&lock);
    pageweave_status status = take(size, space);
    pw_unlock(&lock);
    return status;
}

/* Here and below, a forked child finds the disk off. It never takes the lock, which a thread that
 * it does not have may hold. */
void pw_disk_give(pw_disk_space *space) {
    if (!space || !pw_disk_is_on())
        return;
    pw_lock(&lock);
    for (pw_range *piece = space->pieces, *next = NULL; piece; piece = next) {
        next = piece->next_piece;
        taken -= piece->size;
        pw_holes_give(&records, &spare, piece, 0);
    }
    pw_count_down(&stored, space->size);
    pw_unlock(&lock);
    free(space);
}

void pw_disk_trim(void) {
    if (!pw_disk_is_on())
        return;
    pw_lock(&lock);
    for (pw_range *hole = NULL; (hole = pw_holes_largest(&spare)) &&
                                pw_disk_file_release((pw_stretch){hole->start, hole->size});)
        pw_holes_give(&records, &unreserved, hole, 0);
    pw_unlock(&lock);
}

pageweave_refusal pw_disk_refusal(void) {
    if (!pw_disk_is_on())
        return PAGEWEAVE_TURNED_OFF;
    pw_lock(&lock);
    pageweave_refusal last = refusal;
    pw_unlock(&lock);
    return last;
}

void pw_disk_stats(pageweave_offload_stats *stats) {
    stats->bytes_to_disk = pw_disk_file_bytes_written();
    stats->bytes_from_disk = pw_disk_file_bytes_read();
    stats->disk_bytes = (pageweave_counter){0};
    stats->disk_limit = 0;
    if (!pw_disk_is_on())
        return;
    pw_lock(&lock);
    stats->disk_bytes = stored;
    stats->disk_limit = (int64_t)limit;
    pw_unlock(&lock);
}

static pageweave_status validate(void) {
    size_t found = 0;
    PW_TRY(pw_span_validate(span, SPAN_BYTES, &found));
    PW_TRY(pw_holes_validate(&spare));
    PW_TRY(pw_holes_validate(&unreserved));
    PW_VERIFY(found == taken && taken + spare.bytes + unreserved.bytes == SPAN_BYTES);
    PW_VERIFY((size_t)stored.current <= taken && taken + spare.bytes <= limit);
    return PAGEWEAVE_OK;
}

pageweave_status pw_disk_validate(void) {
    if (!pw_disk_is_on())
        return PAGEWEAVE_OK;
    pw_lock(&lock);
    pageweave_status status = validate();
    pw_unlock(&lock);
    return status;
}
