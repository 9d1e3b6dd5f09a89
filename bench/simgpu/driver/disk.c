/* The disk. This shadows the C library's calls on a file that has no name and uses direct I/O, to
 * charge for them, to make them fail, and under data:sparse to keep them from the real disk. A
 * process is taken to have one such file. */
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "bench/simgpu/driver/state.h"

#define SECTOR (4 * PW_KIB)

/* The memory through which this thread last read or wrote the file. */
static _Thread_local pw_stretch buffer;

static bool is_modelled(int file) {
    int flags = fcntl(file, F_GETFL);
    struct stat status;
    return flags >= 0 && flags & O_DIRECT && !fstat(file, &status) && !status.st_nlink;
}

static int fail_with(int error) {
    errno = error;
    return -1;
}

bool sim_is_disk_buffer(uintptr_t address) { return address - buffer.start < buffer.size; }

static void note_buffer(pw_stretch used) {
    if (used.start < buffer.start || used.start > pw_end_of(buffer))
        buffer = used;
    buffer.size = pw_max(buffer.size, pw_end_of(used) - buffer.start);
}

/* Returns the errno of a planted fault, or 0. A fault may shorten the transfer instead. */
static int apply_faults(bool writes, size_t *size) {
    SIM_LOCK();
    if (sim_disk_fault_is_due(SIM_DISK_INTERRUPTED))
        return EINTR;
    if (sim_disk_fault_is_due(writes ? SIM_DISK_WRITE_ERROR : SIM_DISK_READ_ERROR))
        return EIO;
    if (writes && sim_disk_fault_is_due(SIM_DISK_FULL_AT_WRITE))
        return ENOSPC;
    if (sim_disk_fault_is_due(SIM_DISK_PARTIAL))
        *size = pw_round_up(*size / 2, SECTOR);
    return 0;
}

/* Returns how many bytes the caller is told of. */
static size_t finish(bool writes, char *memory, size_t size) {
    SIM_LOCK();
    *(writes ? &sim_count.bytes_to_disk : &sim_count.bytes_from_disk) += (int64_t)size;
    sim_use_disk(writes, size);
    if (!writes && sim_disk_fault_is_due(SIM_DISK_CHANGED))
        memory[size / 2] ^= 1;
    return !writes && sim_disk_fault_is_due(SIM_DISK_SHORT_READ) ? size / 2 - 1 : size;
}

static ssize_t transfer(bool writes, int file, const struct iovec *parts, int count, off_t at) {
    long call = writes ? SYS_pwritev : SYS_preadv;
    if (count != 1 || !is_modelled(file))
        return syscall(call, file, parts, count, at, 0L);
    struct iovec part = *parts;
    int error = apply_faults(writes, &part.iov_len);
    if (error)
        return fail_with(error);
    note_buffer((pw_stretch){(uintptr_t)part.iov_base, part.iov_len});
    ssize_t moved = (ssize_t)part.iov_len;
    /* The real transfer runs without the lock, so that several overlap. */
    if (sim.real_data)
        moved = syscall(call, file, &part, 1, at, 0L);
    else if (writes)
        sim_image_write((pw_stretch){(uintptr_t)at, part.iov_len}, part.iov_base);
    else
        sim_image_read((pw_stretch){(uintptr_t)at, part.iov_len}, part.iov_base);
    return moved > 0 ? (ssize_t)finish(writes, part.iov_base, (size_t)moved) : moved;
}

SIM_EXPORT ssize_t preadv(int fd, const struct iovec *iovec, int count, off_t offset) {
    return transfer(false, fd, iovec, count, offset);
}

SIM_EXPORT ssize_t pwritev(int fd, const struct iovec *iovec, int count, off_t offset) {
    return transfer(true, fd, iovec, count, offset);
}

/* The C library's fstatvfs64 is the same function under a name that is not shadowed. */
static int survey(int file, struct statvfs *system) {
    _Static_assert(sizeof(struct statvfs) == sizeof(struct statvfs64), "a 64-bit system");
    return fstatvfs64(file, (struct statvfs64 *)system);
}

SIM_EXPORT int fstatvfs(int fildes, struct statvfs *buf) {
    int result = survey(fildes, buf);
    if (result || !is_modelled(fildes))
        return result;
    SIM_LOCK();
    if (sim.disk != SIZE_MAX) {
        buf->f_frsize = SECTOR;
        buf->f_blocks = buf->f_bavail = sim.disk / SECTOR;
    }
    if (sim.disk != SIZE_MAX || !sim.real_data)
        buf->f_bfree = buf->f_bavail =
            pw_saturating_sub(buf->f_bavail, sim_image_reserved() / buf->f_frsize);
    return 0;
}

SIM_EXPORT int fallocate(int fd, int mode, off_t offset, off_t len) {
    if (!is_modelled(fd))
        return (int)syscall(SYS_fallocate, fd, mode, offset, len);
    SIM_LOCK();
    bool reserves = !(mode & FALLOC_FL_PUNCH_HOLE);
    if (sim_disk_fault_is_due(SIM_DISK_INTERRUPTED))
        return fail_with(EINTR);
    if (sim_disk_fault_is_due(SIM_DISK_NO_FALLOCATE))
        return fail_with(EOPNOTSUPP);
    if (reserves &&
        (sim_disk_fault_is_due(SIM_DISK_FULL) || sim_image_reserved() + (size_t)len > sim.disk))
        return fail_with(ENOSPC);
    if (sim.real_data && syscall(SYS_fallocate, fd, mode, offset, len))
        return -1;
    sim_image_reserve((pw_stretch){(uintptr_t)offset, (size_t)len}, reserves);
    return 0;
}
