#include "residency/mapped_files.h"

#include <ATen/MapAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "adapter.h"

namespace pageweave::paging {
namespace {

/* The kernel maps this much around each fault, so a smaller tensor would soon be mapped again. */
constexpr size_t SMALLEST_UNMAPPED = 64 << 10;

/* safetensors and `torch.load` map the whole file as one storage, and give each tensor a slice. */
std::atomic<c10::DeleterFnPtr> slice_deleter;

bool is_slice_of_a_file(const c10::Storage &storage) {
    const c10::DataPtr &data = storage.data_ptr();
    return data.get_context() && data.get_deleter() == slice_deleter &&
           at::MapAllocator::fromDataPtr(
               static_cast<const c10::StorageImpl *>(data.get_context())->data_ptr());
}

/* A script that copies the same tensor in every step would only pay for mapping it again. */
class CopiedBytes {
  public:
    bool add_unless_repeated(const c10::Storage &storage, size_t bytes) {
        /* A forked worker may inherit the lock held, and a missed count does no harm. */
        std::unique_lock<std::mutex> guard(lock_, std::try_to_lock);
        if (!guard)
            return true;
        if (counts_.size() >= next_sweep_) {
            for (auto each = counts_.begin(); each != counts_.end();)
                each = each->second.storage.expired() ? counts_.erase(each) : std::next(each);
            next_sweep_ = 2 * counts_.size() + 64;
        }
        auto place = counts_.try_emplace(storage.unsafeGetStorageImpl(),
                                         Count{storage.getWeakStorageImpl(), 0});
        /* Twice, because tied weights are loaded once for each of their names. */
        return (place.first->second.bytes += bytes) <= 2 * storage.nbytes();
    }

  private:
    struct Count {
        /* It also keeps another storage from getting this one's address. */
        c10::weak_intrusive_ptr<c10::StorageImpl> storage;
        size_t bytes;
    };
    std::mutex lock_;
    std::unordered_map<const c10::StorageImpl *, Count> counts_;
    size_t next_sweep_ = 0;
};

auto &copied_bytes = *new CopiedBytes; /* NOLINT(bugprone-unhandled-*) */

/* A page that the script has written to is the process's own, and unmapping it would lose the
 * change. So only those go that the kernel reports as the file's, and none if it does not say. */
void unmap_unchanged_pages(uintptr_t start, size_t bytes) {
    constexpr uint64_t PRESENT_AND_OF_A_FILE = uint64_t{1} << 63 | uint64_t{1} << 61;
    auto is_unchanged = [](uint64_t entry) { return !(~entry & PRESENT_AND_OF_A_FILE); };
    auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (pagemap < 0)
        return;
    std::array<uint64_t, 1024> entries;
    for (size_t first = (start + page - 1) / page, end = (start + bytes) / page; first < end;) {
        ssize_t got = pread(pagemap, entries.data(), std::min(entries.size(), end - first) * 8,
                            static_cast<off_t>(first * 8));
        if (got < 8)
            break;
        for (uint64_t *run = entries.data(), *last = run + got / 8;
             (run = std::find_if(run, last, is_unchanged)) != last;) {
            uint64_t *after = std::find_if_not(run, last, is_unchanged);
            madvise(reinterpret_cast<void *>((first + (run - entries.data())) * page),
                    (after - run) * page, MADV_DONTNEED);
            run = after;
        }
        first += got / 8;
    }
    close(pagemap);
}

/* A tensor that changes its type on the way passes through a block of malloc's. glibc keeps such
 * blocks and seldom uses them again, unless they are over 32 MiB. A change may halve the size. */
void trim_heap_now_and_then(size_t copied) {
    constexpr size_t LARGEST_COUNTED = 64 << 20, INTERVAL = 32 << 20;
    static std::atomic<size_t> untrimmed;
    if (copied <= LARGEST_COUNTED && (untrimmed += copied) >= INTERVAL) {
        untrimmed = 0;
        malloc_trim(0);
    }
}

struct CopyFromFile {
    const at::RecordFunction *call;
    c10::Storage storage; /* the operator may drop its arguments before it ends */
    size_t offset, bytes;
};

thread_local CopyFromFile *current_copy;

} // namespace

void note_copy_from(const at::RecordFunction &call, const c10::IValue &source) {
    const c10::TensorImpl *tensor = source.isTensor() ? source.unsafeToTensorImpl() : nullptr;
    if (!tensor || !tensor->unsafe_storage() || tensor->is_python_dispatch() || !tensor->is_cpu() ||
        !is_slice_of_a_file(tensor->unsafe_storage()) || source.toTensor().is_nested())
        return;
    size_t bytes = tensor->numel() * tensor->itemsize();
    /* Another thread may be writing to the gaps in a view. */
    if (bytes < SMALLEST_UNMAPPED || !tensor->is_non_overlapping_and_dense())
        return;
    /* Of two copies, one inside the other, the inner one reads the file. */
    auto *outer = std::exchange(
        current_copy, new CopyFromFile{&call, tensor->unsafe_storage(),
                                       tensor->storage_offset() * tensor->itemsize(), bytes});
    copies_from_files += !outer;
    delete outer;
}

void unmap_what_was_copied(const at::RecordFunction &call) {
    if (!current_copy || current_copy->call != &call)
        return;
    std::unique_ptr<CopyFromFile> copy(std::exchange(current_copy, nullptr));
    copies_from_files--;
    if (!is_slice_of_a_file(copy->storage) ||
        !copied_bytes.add_unless_repeated(copy->storage, copy->bytes))
        return;
    unmap_unchanged_pages(reinterpret_cast<uintptr_t>(copy->storage.data()) + copy->offset,
                          copy->bytes);
    trim_heap_now_and_then(copy->bytes);
}

/* Turns this on, given a storage on the CPU and a slice of it. */
ADAPTER_EXPORT const char *pageweave_paging_unmap_copied_files(const c10::StorageImpl *whole,
                                                               const c10::StorageImpl *slice) {
    if (slice->data_ptr().get_context() != whole)
        return "a slice of a storage no longer refers to the whole";
    slice_deleter = slice->data_ptr().get_deleter();
    return nullptr;
}

} // namespace pageweave::paging
