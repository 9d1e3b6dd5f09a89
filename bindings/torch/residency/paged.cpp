#include "residency/paged.h"

#include <pthread.h>

#include "compat/pointer_watch.h"
#include "residency/placeholders.h"
#include "translate.h"

namespace pageweave::paging {

namespace {

struct PagedDevice {
    std::atomic<pageweave_manager *> manager{nullptr}; /* once it has had a paged storage */
    std::atomic<bool> awake{false}, has_failed_a_graph{false};
    BriefLock lock;
    std::list<Paged *> dormant; /* oldest first */
};

/* Never destroyed: tensors are freed until the very end of the process. */
auto &paged_devices = *new std::array<PagedDevice, 64>; /* NOLINT(bugprone-unhandled-*) */
auto &placeholders = *new Placeholders;                 /* NOLINT(bugprone-unhandled-*) */

c10::DeleterFnPtr free_to_heap;
bool in_forked_child;

} // namespace

std::atomic<bool> pageweave_paging_has_woken{false};

using Watch = PointerWatch<Paged::destroy>;

bool Paged::is_idle() {
    /* Its pages may be about to go, and whoever takes the pointer next must get them back. */
    if (!holds_)
        renew_watch();
    return !holds_;
}

void *Paged::replace_memory(void *memory) {
    void *before = std::exchange(memory_, memory);
    if (!before || !memory || !holds_)
        return before;
    former_.push_back(before);
    return nullptr;
}

void Paged::wake(int ordinal) {
    PagedDevice &device = paged_devices.at(ordinal);
    std::lock_guard<BriefLock> listing(device.lock);
    device.awake = pageweave_paging_has_woken = true;
    for (Paged *paged : std::exchange(device.dormant, {})) {
        paged->among_dormant_.reset();
        Guard guard(paged->lock_);
        if (!paged->holds_)
            paged->open(0, nullptr, PAGEWEAVE_PERMANENT_STREAM);
    }
}

std::vector<c10::intrusive_ptr<Paged>> Paged::promised_while_dormant(c10::DeviceIndex device) {
    std::vector<c10::intrusive_ptr<Paged>> found;
    std::lock_guard<BriefLock> listing(paged_devices.at(device).lock);
    for (Paged *paged : paged_devices[device].dormant) {
        Guard guard(paged->lock_);
        if (paged->promised_)
            found.push_back(c10::intrusive_ptr<Paged>::reclaim_copy(paged));
    }
    return found;
}

void Paged::destroy(void *dying) {
    if (in_forked_child)
        return;
    auto paged = c10::intrusive_ptr<Paged>::reclaim(static_cast<Paged *>(dying));
    PagedDevice &device = paged_devices.at(paged->device_);
    std::unique_lock<BriefLock> listing(device.lock);
    if (paged->among_dormant_)
        device.dormant.erase(*paged->among_dormant_);
    listing.unlock();

    Lock guard(paged->lock_);
    paged->dead_ = true;
    bool has_window = paged->window_;
    guard.unlock();
    if (has_window)
        paged->close_window(std::nullopt);
    if (paged->close_buffer() && paged->memory_)
        free_memory(paged->memory_);
    paged->drop_promise();
    if (paged->placeholder_)
        placeholders.give(paged->placeholder_, paged->size_);
}

static void record_stream_if_paged(const c10::DataPtr &data, c10::cuda::CUDAStream stream) {
    if (Paged *paged = Paged::of(data))
        paged->record_stream(stream);
}

static bool note_failed_graph(c10::DeviceIndex device) {
    return !paged_devices.at(device).has_failed_a_graph.exchange(true) && !awake_manager(device);
}

static bool inspect_if_paged(c10::StorageImpl &storage, Visitor visit) {
    Paged *paged = Paged::of(storage);
    if (paged)
        paged->inspect(visit);
    return paged != nullptr;
}

void start_storages(bool (*pointer_taken)(c10::StorageImpl &), void (*allocated)(void *, size_t)) {
    static const PagingHooks hooks{record_stream_if_paged, pointer_taken, allocated,
                                   note_failed_graph, inspect_if_paged};
    on_pointer_taken = pointer_taken;
    free_to_heap = caching::get()->raw_deleter();
    /* A child that is forked before any storage is paged may still start CUDA, and page its own. */
    pthread_atfork(nullptr, nullptr, [] {
        in_forked_child = std::any_of(paged_devices.begin(), paged_devices.end(),
                                      [](const PagedDevice &each) { return each.manager.load(); });
    });
    start_paging(Paged::wake);
    allocator_services()->set_paging(&hooks);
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
            free_to_heap(allocator_services()->allocate(too_much, device, nullptr,
                                                        PAGEWEAVE_PERMANENT_STREAM));
        });
}

/* A graph keeps a tensor where it finds it, so promises are kept first. Once the GPU has been short
 * everything is evicted instead, and what the graph needs is fetched straight to its address. */
void prepare_for_capture(c10::DeviceIndex device) {
    if (is_any_stream_captured())
        return;
    if (paged_devices.at(device).manager && !awake_manager(device))
        wake_if_full(device);
    for (const auto &paged : Paged::promised_while_dormant(device))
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
    : Owned(storage), storage_(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage)),
      memory_(pointer_of(storage).get()), shown_(memory_) {}

Paged *Paged::adopt(c10::StorageImpl &storage, bool escaped) {
    pageweave_block_info block;
    if (pointer_of(storage).get_deleter() != free_to_heap ||
        storage.nbytes() < PAGEWEAVE_SMALLEST_MOVED ||
        pageweave_describe(pointer_of(storage).get(), &block, sizeof block) != PAGEWEAVE_OK ||
        block.overflowed)
        return of(storage);
    PagedDevice &device = paged_devices.at(block.device);
    /* The manager has to be there for the first shortage. */
    if (!device.manager)
        device.manager = manager_of(storage.device().index());
    auto paged = c10::make_intrusive<Paged>(storage);
    paged->exposure_ = escaped ? PAGEWEAVE_ESCAPES : 0;

    std::lock_guard<BriefLock> listing(device.lock);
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
    if (buffer_ || dead_ || (!exposure_ && !placeholder()) || open_buffer() != PAGEWEAVE_OK)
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
    check_fetch(pageweave_buffer_access(buffer_, site, stream, flags | flags_for(stream)));
}

void Paged::announce(uint64_t site, c10::cuda::CUDAStream stream, unsigned flags) {
    if (is_any_stream_captured())
        fetch_without_waiting(stream);
    access(site, stream, flags);
    Lock guard(lock_);
    /* The window's thread may be about to read the pointer, for a stream that has not waited. */
    if (window_ && holds_ > 1) {
        guard.unlock();
        stream.synchronize();
        guard.lock();
    }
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
        synchronize_quietly(stream);
    else if (!holds_ && paged_devices[device_].awake)
        open(site, stream, flags_for(stream));
    if (holds_ || former_.empty())
        return;
    std::vector<void *> former = std::exchange(former_, {});
    guard.unlock();
    std::for_each(former.begin(), former.end(), free_memory);
}

void Paged::disown() {
    Lock guard(lock_);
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
