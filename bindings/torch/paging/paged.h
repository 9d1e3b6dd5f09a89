/* PyTorch's storages as paged buffers.
 *
 * Until a device is first short its storages are dormant: they have no buffer, and only their holds
 * are counted. Afterwards a storage shows its real address only while it is held, or once that has
 * escaped. Otherwise it shows a placeholder, so that a read which nobody announced faults. */
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/cuda/CUDAStream.h>

#include <list>
#include <mutex>

#include "adapter.h"

namespace pageweave::paging {

/* Below this, the calls cost more than the memory is worth. */
constexpr size_t SMALLEST_PAGED = 64 << 10;

bool install_storages();

/* NULL until the device has been short. */
pageweave_manager *awake_manager(c10::DeviceIndex device);

/* Defined with the holds. Returns false for a storage that is not paged. */
bool note_pointer_taken(c10::StorageImpl &storage);

class Paged : public c10::intrusive_ptr_target {
  public:
    static Paged *of(const c10::DataPtr &data);
    static Paged *of(c10::StorageImpl &storage);

    /* NULL if the storage is small, or its memory is not the card's heap. */
    static Paged *adopt(c10::StorageImpl &storage, bool escaped);

    explicit Paged(c10::StorageImpl &storage);

    c10::DeviceIndex device() const { return device_; }

    /* A held storage is not evicted. Returns whether it has a buffer, to which the use must then be
     * announced; that ends with the hold. It gets none while it is held. */
    bool hold();
    void announce(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags);
    void release(int announcements, uint64_t site, c10::cuda::CUDAStream stream) noexcept;

    /* The address is handed out for good. `flags` has PAGEWEAVE_ESCAPES or PAGEWEAVE_WIRES. */
    void expose(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags);

    /* Gives a wired storage its memory back, and so ends this. */
    void disown();

    /* An address that tells this storage from all others, and costs no fetch. */
    void *identity();

    /* NULL while it is dormant. It lasts as long as the storage has this memory. */
    pageweave_buffer *buffer();

    /* Nothing moves during the visit. */
    void inspect(Visitor visit);

    void record_stream(c10::cuda::CUDAStream stream);
    void renew_watch();

    /* A hint for the thread that last held it, which checks it. */
    std::atomic<uint32_t> hold_index{0};

  private:
    friend struct Owner;

    bool is_attached();
    void open(uint64_t site, cudaStream_t stream, unsigned flags) noexcept;
    void show(void *address);
    void access(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags);

    /* Keeps the object, but not its data, alive. */
    const c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
    const size_t size_;
    const c10::DeviceIndex device_;

    /* It is held across no call of the library's that could wait for another thread. */
    std::recursive_mutex lock_;
    void *memory_, *shown_, *placeholder_ = nullptr, *context_ = nullptr;
    pageweave_buffer *buffer_ = nullptr;
    int holds_ = 0;
    unsigned exposure_ = 0;
    bool dead_ = false;

    /* Under the device's lock. */
    std::optional<std::list<Paged *>::iterator> among_dormant_;
};

} // namespace pageweave::paging
