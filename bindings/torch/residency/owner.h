/* The one owner of PyTorch's storages, behind every kind of offload. The library decides what moves
 * and orders the copies, and the owner swaps a storage's memory when it is told to. That changes no
 * reference count, and so never needs Python's lock.
 *
 * Storages come from two feeds: what autograd saves (saved.h), and what operators use (paged.h).
 * Those differ in how they know that a storage is idle, and in where they keep its memory. */
#pragma once

#include <mutex>

#include "adapter.h"
#include "residency/brief_lock.h"

namespace pageweave {

/* NULL unless pageweave is PyTorch's allocator. Saved tensors can be offloaded on any. */
const AllocatorServices *allocator_services();

/* Opens it on first use. */
pageweave_manager *manager_of(c10::DeviceIndex device);

/* Turns paging on, before any storage has a buffer. `wake` is called at a GPU's first shortage. */
void start_paging(void (*wake)(int device));
bool is_paging();

/* A storage that may have a buffer. A memory is the address of a block of PyTorch's allocator. */
class Owned {
  public:
    Owned(const Owned &) = delete;
    Owned &operator=(const Owned &) = delete;

    c10::DeviceIndex device() const { return device_; }

  protected:
    using Guard = std::lock_guard<BriefLock>;
    using Lock = std::unique_lock<BriefLock>;

    explicit Owned(const c10::StorageImpl &storage)
        : size_(storage.nbytes()), device_(storage.device().index()) {}
    ~Owned() = default;

    /* These three are called with the lock held. The first returns NULL if there is no memory that
     * could move. The last returns a memory to free, or NULL. */
    virtual void *memory() = 0;
    virtual bool is_idle() = 0;
    virtual void *replace_memory(void *memory) = 0;

    pageweave_status open_buffer();

    /* If this returns false, a transfer may still be using the memory, which must then be kept. */
    bool close_buffer();

    /* For a call that may have had to allocate. It throws the allocator's own error. */
    static void check_fetch(pageweave_status status);
    static void free_memory(void *memory);

    const size_t size_;
    const c10::DeviceIndex device_;

    /* It is held across no call of the library's that could wait for another thread. */
    BriefLock lock_;
    pageweave_buffer *buffer_ = nullptr;

  private:
    friend struct Owner;
};

} // namespace pageweave
