/* PyTorch's storages as paged buffers.
 *
 * Until a GPU is first short its storages are dormant: they have no buffer, and only their holds
 * are counted. Afterwards a storage shows its real address only while it is held, or once that has
 * escaped. Otherwise it shows a placeholder, so that a read which nobody announced faults.
 *
 * Outside operators a storage has one address for life, which is settled when it is first asked
 * for. Code that may use it gets the place where the data lies, and the data stays there. Code that
 * only keeps it as a key is promised an address with nothing behind it, and the data moves there if
 * it ever escapes. */
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/cuda/CUDAStream.h>

#include <chrono>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "residency/footprints.h"
#include "residency/owner.h"

namespace pageweave::paging {

/* Call it once. Of the hooks, the caller gives those that the holds answer. */
void start_storages(bool (*pointer_taken)(c10::StorageImpl &), void (*allocated)(void *, size_t));

/* Whether any GPU has been short. Python reads it too. */
extern "C" __attribute__((visibility("default"))) std::atomic<bool> pageweave_paging_has_woken;

/* NULL until the GPU has been short. */
pageweave_manager *awake_manager(c10::DeviceIndex device);

/* Readies a GPU for a stream capture, during which nothing can be evicted or moved. */
void prepare_for_capture(c10::DeviceIndex device);

inline bool is_any_stream_captured() { return allocator_services()->is_any_stream_captured(); }

enum class Identity : uint8_t {
    ANY,      /* it is only tested for zero, or for alignment */
    LIFELONG, /* the one that every other caller gets */
    KEY,      /* the same where pages can be mapped, and elsewhere a placeholder: savers ask for the
                 address of every tensor, and those cannot all escape */
};

struct Exposure {
    uint64_t site;
    c10::cuda::CUDAStream stream;
    unsigned flags;    /* PAGEWEAVE_ESCAPES or PAGEWEAVE_WIRES, and PAGEWEAVE_CAPTURING */
    int own_holds = 0; /* of the calling thread */
    bool has_lent_pointer = false; /* to code that is yet to launch its kernel */
    bool until_graphs_end = false; /* only the graph that is being captured gets the address */
};

class Paged final : public c10::intrusive_ptr_target, public Owned {
  public:
    static Paged *of(const c10::DataPtr &data);
    static Paged *of(c10::StorageImpl &storage);

    /* NULL if the storage is small, or its memory is not the GPU's heap. */
    static Paged *adopt(c10::StorageImpl &storage, bool escaped);

    explicit Paged(c10::StorageImpl &storage);

    bool belongs_to(const c10::weak_intrusive_ptr<c10::StorageImpl> &storage) const {
        return storage == storage_;
    }

    /* A held storage is not evicted. Returns whether it has a buffer, to which the use must then be
     * announced; that ends with the hold. It gets none while it is held. */
    bool hold();
    void announce(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags);
    void release(bool had_buffer, int announcements, uint64_t site,
                 c10::cuda::CUDAStream stream) noexcept;

    /* In windows.cpp. In place of an announcement, shows only these rows until the second is
     * called. It fails if there is no room, or another thread holds the storage. One that comes
     * later waits for a window that writes, and replaces any other with the whole storage. */
    bool open_window(const Footprint &footprint, c10::cuda::CUDAStream stream, bool writes);
    void close_window(std::optional<c10::cuda::CUDAStream> stream) noexcept;

    /* Hands the address out. It stays valid from then on. */
    void expose(const Exposure &how, c10::function_ref<const char *()> name_taker);
    bool has_known_taker();
    bool is_dead();
    bool contains(uintptr_t address);

    /* Moves the data to its promised address now, if it has one. */
    void keep_promise();

    /* Gives a wired storage its memory back, and so ends this. */
    void disown();

    /* An address that tells this storage from all others, and costs no fetch. NULL if only an
     * escape can give what is wanted. `wasted` counts the promises that later cost a copy. */
    void *identity(Identity wanted, std::atomic<unsigned> *wasted);

    /* NULL while it is dormant. It lasts as long as the storage has this memory. */
    pageweave_buffer *buffer();

    /* Nothing moves during the visit. */
    void inspect(Visitor visit);

    void record_stream(c10::cuda::CUDAStream stream);
    void renew_watch();

    /* Opens the buffers of a GPU's dormant storages. */
    static void wake(int device);
    static std::vector<c10::intrusive_ptr<Paged>> promised_while_dormant(c10::DeviceIndex device);

    /* The storage's deleter. */
    static void destroy(void *paged);

    /* A hint for the thread that last held it, which checks it. */
    std::atomic<uint32_t> hold_index{0};

  private:
    void *memory() override { return memory_; }
    bool is_idle() override;
    void *replace_memory(void *memory) override;

    bool is_fixed() const { return exposure_ || graphs_; }
    void *placeholder();
    bool is_attached();
    void open(uint64_t site, cudaStream_t stream, unsigned flags) noexcept;
    void show(void *address);
    void access(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags);

    /* In escapes.cpp. Those that take the lock's guard may release it meanwhile. */
    bool await(Lock &guard, std::chrono::seconds patience, c10::function_ref<bool()> is_over);
    void await_mover(Lock &guard, int own_holds);
    void wake_waiters() const;
    void as_mover(Lock &guard, c10::function_ref<void()> action);
    void place(Lock &guard, const Exposure &how);
    void fetch_without_waiting(c10::cuda::CUDAStream stream);
    void drop_promise();
    static void end_loan(void *lent);

    /* Keeps the object, but not its data, alive. */
    const c10::weak_intrusive_ptr<c10::StorageImpl> storage_;

    void *memory_, *shown_, *placeholder_ = nullptr, *context_ = nullptr;
    int holds_ = 0;
    unsigned exposure_ = 0;
    bool dead_ = false, has_known_taker_ = false;

    pageweave_window *window_ = nullptr;
    void *window_origin_ = nullptr;
    bool is_window_exclusive_ = false; /* its thread counts as the mover */

    void *promised_ = nullptr;
    int is_promise_fresh_ = 0;
    std::atomic<unsigned> *wasted_promises_ = nullptr;
    int graphs_ = 0;             /* loans of the address to graphs that still exist */
    std::vector<void *> former_; /* memory that it has left, and that its holders may still read */

    /* While one thread moves the data, no other begins to hold it. */
    std::thread::id mover_;
    int waiters_ = 0, parked_holds_ = 0; /* the second: of threads that wait for the mover */

    /* Under the GPU's lock. */
    std::optional<std::list<Paged *>::iterator> among_dormant_;
};

} // namespace pageweave::paging
