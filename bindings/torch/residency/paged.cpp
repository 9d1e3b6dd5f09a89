#include "residency/paged.h"

#include <pthread.h>

#include <cstdio>

#include "adapter.h"
#include "compat/pointer_watch.h"
#include "compat/python.h"
#include "compat/storage_access.h"
#include "residency/placeholders.h"
#include "translate.h"

namespace pageweave::paging {

using Guard = std::lock_guard<std::recursive_mutex>;

namespace {

struct PagedDevice {
    std::atomic<pageweave_manager *> manager{nullptr};
    std::atomic<bool> awake{false}, has_failed_a_graph{false};
    std::mutex lock;
    std::list<Paged *> dormant; /* oldest first */
};

/* Never destroyed: tensors are freed until the very end of the process. */
auto &paged_devices = *new std::array<PagedDevice, 64>; /* NOLINT(bugprone-unhandled-*) */
auto &placeholders = *new Placeholders;                 /* NOLINT(bugprone-unhandled-*) */

const AllocatorServices *services;
thread_local std::vector<int> pauses; /* the states of Python's lock before them */
c10::DeleterFnPtr free_to_heap;
bool in_forked_child;
thread_local std::exception_ptr fetch_error;

} // namespace

/* Python reads it. */
extern "C" {
__attribute__((visibility("default"))) std::atomic<bool> pageweave_paging_has_woken{false};
}

/* The library's view of a Paged. A memory is a block's address. */
struct Owner {
    static Paged &self(void *paged) { return *static_cast<Paged *>(paged); }

    static void *locate(void *paged, int only_if_idle) {
        Guard guard(self(paged).lock_);
        if (only_if_idle && self(paged).holds_)
            return nullptr;
        /* Its pages may be about to go, and whoever takes the pointer next must get them back. */
        if (only_if_idle)
            self(paged).renew_watch();
        return self(paged).memory_;
    }

    static void *attach(void *paged, void *memory) {
        Guard guard(self(paged).lock_);
        void *before = std::exchange(self(paged).memory_, memory);
        if (!before || !self(paged).holds_)
            return before;
        self(paged).former_.push_back(before);
        return nullptr;
    }

    /* A holder who comes too late has not been shown the address yet. */
    static void *detach(void *paged, int regardless) {
        Guard guard(self(paged).lock_);
        return regardless || !self(paged).holds_ ? std::exchange(self(paged).memory_, nullptr)
                                                 : nullptr;
    }

    static int record_stream(void *paged, pageweave_stream stream, unsigned flags) {
        Guard guard(self(paged).lock_);
        auto record = flags ? pageweave_record_stream : pageweave_record_transient_stream;
        return record(self(paged).memory_, self(paged).device_, stream) == PAGEWEAVE_OK;
    }

    static void *allocate(size_t size, int device, pageweave_stream stream, unsigned flags) try {
        return services->allocate(size, device, stream, flags);
    } catch (...) {
        fetch_error = std::current_exception();
        return nullptr;
    }

    static void free(void *memory) {
        reason_for_failure([&] { free_to_heap(memory); });
    }

    static void wake(int ordinal) {
        PagedDevice &device = paged_devices.at(ordinal);
        std::lock_guard<std::mutex> listing(device.lock);
        device.awake = pageweave_paging_has_woken = true;
        for (Paged *paged : std::exchange(device.dormant, {})) {
            paged->among_dormant_.reset();
            Guard guard(paged->lock_);
            if (!paged->holds_)
                paged->open(0, nullptr, PAGEWEAVE_PERMANENT_STREAM);
        }
    }

    /* With Python's lock in hand, every Python thread comes to a stop. */
    static int pause_threads() {
        if (!Py_IsInitialized())
            return false;
        pauses.push_back(PyGILState_Ensure());
        if (!is_any_stream_captured())
            return true;
        resume_threads();
        return false;
    }

    static void resume_threads() {
        PyGILState_Release(pauses.back());
        pauses.pop_back();
    }

    static std::vector<c10::intrusive_ptr<Paged>> promised_while_dormant(PagedDevice &device) {
        std::vector<c10::intrusive_ptr<Paged>> found;
        std::lock_guard<std::mutex> listing(device.lock);
        for (Paged *paged : device.dormant) {
            Guard guard(paged->lock_);
            if (paged->promised_)
                found.push_back(c10::intrusive_ptr<Paged>::reclaim_copy(paged));
        }
        return found;
    }

    static void bury(void *dying) {
        if (in_forked_child)
            return;
        auto paged = c10::intrusive_ptr<Paged>::reclaim(&self(dying));
        PagedDevice &device = paged_devices.at(paged->device_);
        std::unique_lock<std::mutex> listing(device.lock);
        if (paged->among_dormant_)
            device.dormant.erase(*paged->among_dormant_);
        listing.unlock();

        std::unique_lock<std::recursive_mutex> guard(paged->lock_);
        paged->dead_ = true;
        pageweave_buffer *buffer = std::exchange(paged->buffer_, nullptr);
        guard.unlock();
        if (pageweave_buffer_close(buffer) != PAGEWEAVE_OK)
            std::fprintf(stderr, "pageweave: a tensor is never freed, because %s\n",
                         pageweave_last_error());
        else if (paged->memory_)
            free(paged->memory_);
        paged->drop_promise();
        if (paged->placeholder_)
            placeholders.give(paged->placeholder_, paged->size_);
    }

    /* Of two threads that both open one, the later leaves its own empty. */
    static void open_manager(c10::DeviceIndex ordinal) {
        const pageweave_owner owner{locate,        attach, detach, record_stream,   allocate,
                                    free,          1,      wake,   services->adopt, pause_threads,
                                    resume_threads};
        pageweave_manager *opened = nullptr, *first = nullptr;
        check(pageweave_manager_open(&opened, ordinal, &owner, sizeof owner));
        paged_devices.at(ordinal).manager.compare_exchange_strong(first, opened);
    }
};

using Watch = PointerWatch<Owner::bury, note_pointer_taken>;

bool install_storages() {
    static const PagingHooks hooks{[](const c10::DataPtr &data, c10::cuda::CUDAStream stream) {
                                       if (Paged *paged = Paged::of(data))
                                           paged->record_stream(stream);
                                   },
                                   note_pointer_taken, note_allocation,
                                   [](c10::DeviceIndex device) {
                                       return !paged_devices.at(device).has_failed_a_graph.exchange(
                                                  true) &&
                                              !awake_manager(device);
                                   },
                                   [](c10::StorageImpl &storage, Visitor visit) {
                                       Paged *paged = Paged::of(storage);
                                       if (paged)
                                           paged->inspect(visit);
                                       return paged != nullptr;
                                   }};
    free_to_heap = caching::get()->raw_deleter();
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });
    services = reinterpret_cast<decltype(&pageweave_adapter_set_paging)>(
        dlsym(RTLD_DEFAULT, "pageweave_adapter_set_paging"))(&hooks);
    return Watch::install() && observe_storage_access(note_storage_access);
}

void check_placement(pageweave_status status) {
    TORCH_CHECK_WITH(OutOfMemoryError, status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY,
                     services->explain_shortage(pageweave_last_error()));
    check(status);
}

bool is_any_stream_captured() { return services->is_any_stream_captured(); }

bool after_graphs(cudaStream_t stream, void (*action)(void *), void *argument) {
    return services->after_graphs(stream, action, argument);
}

/* What a graph will make is not known. So a GPU that has never been short is left alone, unless it
 * has next to no room or has failed a graph before. A request for more than there is wakes it. */
static void wake_if_full(c10::DeviceIndex device) {
    constexpr size_t SMALL_GRAPH = 32 << 20;
    size_t room = 0;
    pageweave_device_stats stats;
    check(pageweave_largest_block(device, &room));
    pageweave_get_device_stats(device, &stats, sizeof stats);
    auto allocated = static_cast<size_t>(stats.allocated_bytes[PAGEWEAVE_ALL].current);
    if (room < std::min(SMALL_GRAPH, allocated / 8) || paged_devices[device].has_failed_a_graph)
        reason_for_failure([&] {
            size_t too_much = room + stats.page_size;
            free_to_heap(services->allocate(too_much, device, nullptr, PAGEWEAVE_PERMANENT_STREAM));
        });
}

/* A graph keeps a tensor where it finds it, so promises are kept first. Once the GPU has been short
 * everything is evicted instead, and what the graph needs is fetched straight to its address. */
void prepare_for_capture(c10::DeviceIndex device) {
    if (is_any_stream_captured())
        return;
    if (paged_devices.at(device).manager && !awake_manager(device))
        wake_if_full(device);
    for (const auto &paged : Owner::promised_while_dormant(paged_devices.at(device)))
        if (!awake_manager(device))
            paged->keep_promise();
    if (pageweave_manager *manager = awake_manager(device))
        check(pageweave_manager_yield(manager));
}

pageweave_manager *awake_manager(c10::DeviceIndex device) {
    return paged_devices[device].awake ? paged_devices[device].manager.load() : nullptr;
}

Paged *Paged::of(const c10::DataPtr &data) {
    return in_forked_child ? nullptr : static_cast<Paged *>(Watch::watcher_of(data));
}

Paged *Paged::of(c10::StorageImpl &storage) { return of(pointer_of(storage)); }

Paged::Paged(c10::StorageImpl &storage)
    : storage_(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)),
      size_(storage.nbytes()), device_(storage.device().index()),
      memory_(pointer_of(storage).get()), shown_(memory_) {}

Paged *Paged::adopt(c10::StorageImpl &storage, bool escaped) {
    pageweave_block_info block;
    if (pointer_of(storage).get_deleter() != free_to_heap || storage.nbytes() < SMALLEST_PAGED ||
        pageweave_describe(pointer_of(storage).get(), &block, sizeof block) != PAGEWEAVE_OK ||
        block.overflowed)
        return of(storage);
    PagedDevice &device = paged_devices.at(block.device);
    if (!device.manager)
        Owner::open_manager(storage.device().index());
    auto paged = c10::make_intrusive<Paged>(storage);
    paged->exposure_ = escaped ? PAGEWEAVE_ESCAPES : 0;

    std::lock_guard<std::mutex> listing(device.lock);
    if (Paged *earlier = of(storage))
        return earlier;
    if (!device.awake)
        paged->among_dormant_ = device.dormant.insert(device.dormant.end(), paged.get());
    Guard guard(paged->lock_);
    paged->context_ = Watch::begin(storage, paged.get());
    return paged.release();
}

/* The memory can be moved to another storage, but only by taking its pointer. */
bool Paged::is_attached() {
    return !dead_ && pointer_of(*storage_._unsafe_get_target()).get_context() == context_;
}

void Paged::renew_watch() {
    if (!Watch::CLEARS_ITSELF)
        return;
    Guard guard(lock_);
    if (is_attached())
        Watch::renew(*storage_._unsafe_get_target());
}

void Paged::show(void *address) {
    if (is_attached())
        repoint(pointer_of(*storage_._unsafe_get_target()), std::exchange(shown_, address),
                address);
}

/* NULL if the process has no addresses left. */
void *Paged::placeholder() {
    return placeholder_ ? placeholder_ : placeholder_ = placeholders.take(size_);
}

/* If anything fails, the storage stays where it is. */
void Paged::open(uint64_t site, cudaStream_t stream, unsigned flags) noexcept {
    if (buffer_ || dead_ || (!exposure_ && !placeholder()) ||
        pageweave_buffer_open(&buffer_, paged_devices[device_].manager, size_, this) !=
            PAGEWEAVE_OK)
        return;
    /* On a stream that is being captured, an access would count as an escape. */
    bool is_captured = stream && is_capturing(stream);
    if (pageweave_buffer_access(buffer_, site, is_captured ? nullptr : stream, flags | exposure_) !=
        PAGEWEAVE_OK)
        return;
    if (!exposure_ && !holds_)
        show(placeholder_);
    pageweave_buffer_leave(buffer_);
}

bool Paged::is_dead() {
    Guard guard(lock_);
    return dead_;
}

bool Paged::contains(uintptr_t address) {
    Guard guard(lock_);
    return !dead_ && memory_ && address - reinterpret_cast<uintptr_t>(memory_) < size_;
}

pageweave_buffer *Paged::buffer() {
    Guard guard(lock_);
    return buffer_;
}

void Paged::inspect(Visitor visit) {
    Guard guard(lock_);
    visit(memory_, buffer_);
}

bool Paged::hold() {
    Lock guard(lock_);
    await_mover(guard, 0);
    holds_++;
    return buffer_;
}

void Paged::access(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags) {
    pageweave_status status =
        pageweave_buffer_access(buffer_, site, stream, flags | flags_for(stream));
    std::exception_ptr error = std::exchange(fetch_error, nullptr);
    if (error && status != PAGEWEAVE_OK)
        std::rethrow_exception(error);
    check(status);
}

void Paged::announce(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags) {
    if (is_any_stream_captured())
        fetch_without_waiting(stream);
    access(site, stream, flags);
    Guard guard(lock_);
    show(memory_);
}

void Paged::release(bool had_buffer, int announcements, uint64_t site,
                    c10::cuda::CUDAStream stream) noexcept {
    Lock guard(lock_);
    bool unheard = !had_buffer && !dead_ && !is_fixed() && paged_devices[device_].awake;
    holds_--;
    wake_waiters();
    renew_watch();
    if (buffer_ && !holds_ && !is_fixed())
        show(placeholder_);
    for (; buffer_ && announcements; announcements--)
        pageweave_buffer_leave(buffer_);
    /* The last holder tells the library of its own stream alone. */
    if (unheard && (holds_ || buffer_))
        cudaStreamSynchronize(stream);
    else if (!holds_ && paged_devices[device_].awake)
        open(site, stream, flags_for(stream));
    if (holds_ || former_.empty())
        return;
    std::vector<void *> former = std::exchange(former_, {});
    guard.unlock();
    std::for_each(former.begin(), former.end(), Owner::free);
}

void Paged::disown() {
    std::unique_lock<std::recursive_mutex> guard(lock_);
    if (!is_attached())
        return;
    c10::StorageImpl &storage = *storage_._unsafe_get_target();
    void *memory = std::exchange(memory_, nullptr);
    guard.unlock();
    storage.set_data_ptr_noswap(c10::DataPtr(memory, memory, free_to_heap, storage.device()));
}

/* Memory that it gets later is recorded on each stream that is announced. */
void Paged::record_stream(c10::cuda::CUDAStream stream) {
    Guard guard(lock_);
    check(pageweave::record_stream(memory_, stream));
}

} // namespace pageweave::paging
