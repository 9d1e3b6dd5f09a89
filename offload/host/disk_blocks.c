/* Moves a space's blocks between the file and the caller's memory, and checks them.
 *
 * All data passes through a bounce buffer of the thread's own. Direct I/O needs aligned memory that
 * the kernel can pin, which the CUDA driver's may not be. And the caller must not see a block
 * before it has been checked. */
#include <pthread.h>
#include <sys/mman.h>

#include "allocator/base/lock.h"
#include "offload/host/checksum.h"
#include "offload/host/disk.h"
#include "offload/host/disk_file.h"
#include "offload/host/disk_space.h"

/* One huge page, where the kernel has one. A transfer is then one segment for the disk, where it
 * would be one for each 4 KiB. */
#define BOUNCE_BYTES (2 * PW_MIB)

static pthread_key_t bounce_key;

static void unmap_bounce(void *bounce) { munmap(bounce, BOUNCE_BYTES); }

static void create_bounce_key(void) { PW_CHECK(!pthread_key_create(&bounce_key, unmap_bounce)); }

static pageweave_status get_bounce(char **bounce) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_bounce_key);
    if ((*bounce = pthread_getspecific(bounce_key)))
        return PAGEWEAVE_OK;
    char *wide =
        mmap(NULL, 2 * BOUNCE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED)
        return PW_FAIL(PAGEWEAVE_DISK_ERROR, "no host memory for a transfer's buffer (disk:%s)",
                       pw_disk_file_folder());
    size_t before = pw_round_up((uintptr_t)wide, BOUNCE_BYTES) - (uintptr_t)wide;
    *bounce = wide + before;
    munmap(wide, before);
    munmap(*bounce + BOUNCE_BYTES, BOUNCE_BYTES - before);
    madvise(*bounce, BOUNCE_BYTES, MADV_HUGEPAGE);
    /* Were its pages shared with a forked child, a read in flight could land in the child's. */
    madvise(*bounce, BOUNCE_BYTES, MADV_WIPEONFORK);
    pthread_setspecific(bounce_key, *bounce);
    return PAGEWEAVE_OK;
}

/* Whole blocks of a space, as many as fit in the bounce buffer. A short last block is padded with
 * zeros to the end of its sector. */
typedef struct {
    size_t offset, size;
} batch;

/* The first batch of those that hold the bytes from `offset` to `end`. */
static batch batch_at(const pw_disk_space *space, size_t offset, size_t end) {
    size_t first = pw_round_down(offset, PW_DISK_BLOCK);
    size_t last = pw_min(pw_round_up(end, PW_DISK_BLOCK), pw_round_up(space->size, PW_DISK_SECTOR));
    return (batch){first, pw_min(last - first, BOUNCE_BYTES)};
}

static uint64_t checksum_at(batch blocks, const char *bounce, size_t at) {
    return pw_checksum(bounce + at, pw_min(blocks.size - at, PW_DISK_BLOCK));
}

static pageweave_status move_batch(const pw_disk_space *space, batch blocks, char *bounce,
                                   pageweave_status (*move)(pw_stretch, char *)) {
    const pw_range *piece = space->pieces;
    size_t skipped = blocks.offset;
    for (; skipped >= piece->size; piece = piece->next_piece)
        skipped -= piece->size;
    for (size_t done = 0; done < blocks.size; piece = piece->next_piece, skipped = 0) {
        size_t size = pw_min(blocks.size - done, piece->size - skipped);
        PW_TRY(move((pw_stretch){piece->start + skipped, size}, bounce + done));
        done += size;
    }
    return PAGEWEAVE_OK;
}

pageweave_status pw_disk_write(pw_disk_space *space, size_t offset, const void *source,
                               size_t size) {
    size_t end = offset + size;
    PW_ASSERT_UNLOCKED();
    PW_CHECK(offset % PW_DISK_BLOCK == 0 && offset <= end && end <= space->size);
    PW_CHECK(end % PW_DISK_BLOCK == 0 || end == space->size);
    char *bounce = NULL;
    PW_TRY(get_bounce(&bounce));
    for (size_t next = offset; next < end; next += BOUNCE_BYTES) {
        batch blocks = batch_at(space, next, end);
        size_t given = pw_min(blocks.size, end - next);
        memcpy(bounce, (const char *)source + (next - offset), given);
        memset(bounce + given, 0, blocks.size - given);
        /* Before the write, so that if it fails the blocks' old data does not pass as new. */
        for (size_t at = 0; at < blocks.size; at += PW_DISK_BLOCK)
            space->checksums[(next + at) / PW_DISK_BLOCK] = checksum_at(blocks, bounce, at);
        PW_TRY(move_batch(space, blocks, bounce, pw_disk_file_write));
    }
    return PAGEWEAVE_OK;
}

static pageweave_status verify(const pw_disk_space *space, batch blocks, const char *bounce) {
    const uint64_t *expected = &space->checksums[blocks.offset / PW_DISK_BLOCK];
    for (size_t at = 0; at < blocks.size; at += PW_DISK_BLOCK)
        if (checksum_at(blocks, bounce, at) != *expected++)
            return PW_FAIL(PAGEWEAVE_DISK_ERROR,
                           "offloaded data came back from the disk changed, and was not used; the "
                           "disk may be failing (disk:%s)",
                           pw_disk_file_folder());
    return PAGEWEAVE_OK;
}

pageweave_status pw_disk_read(const pw_disk_space *space, size_t offset, void *target,
                              size_t size) {
    size_t end = offset + size;
    PW_ASSERT_UNLOCKED();
    PW_CHECK(offset <= end && end <= space->size);
    char *bounce = NULL;
    PW_TRY(get_bounce(&bounce));
    for (size_t next = offset; next < end;) {
        batch blocks = batch_at(space, next, end);
        PW_TRY(move_batch(space, blocks, bounce, pw_disk_file_read));
        PW_TRY(verify(space, blocks, bounce));
        size_t wanted = pw_min(blocks.offset + blocks.size, end) - next;
        memcpy((char *)target + (next - offset), bounce + (next - blocks.offset), wanted);
        next += wanted;
    }
    return PAGEWEAVE_OK;
}
