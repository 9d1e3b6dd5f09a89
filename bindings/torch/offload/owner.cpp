#include "offload/owner.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cstdio>
#include <mutex>
#include <unordered_map>

#include "adapter.h"
#include "compat/versions.h"
#include "translate.h"

namespace pageweave {

using c10::cuda::CUDAStream;
using Storage = c10::intrusive_ptr<c10::StorageImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/* What all the saves of one storage share. */
class Record {
  public:
    explicit Record(const Storage &saved)
        : origin(saved), size(saved->nbytes()), device(saved->device()), storage(saved) {}
    Record(const Record &) = delete;
    Record &operator=(const Record &) = delete;
    ~Record();

    /* While this lasts, no other storage can get the address by which the record is found. */
    const WeakStorage origin;
    const size_t size;
    const c10::Device device;
    pageweave_buffer *buffer = nullptr;

    /* Changed only by the library's calls. NULL once let go of. */
    Storage storage;

    /* Under the registry's lock. */
    std::optional<WeakTensor> last_saved;
    int64_t last_version = 0;
};

namespace {

/* Its lock is taken last. Nothing is freed under it, since that can call into Python. */
struct Registry {
    std::mutex lock;
    std::unordered_map<const c10::StorageImpl *, std::weak_ptr<Record>> records;
    /* Memory that is still the script's, and that it may yet use on another stream. */
    std::unordered_map<const Record *, void *> let_go;
};

/* Never destroyed: graphs are freed until the very end of the process. */
Registry &registry = *new Registry; /* NOLINT(bugprone-unhandled-exception-at-new) */

/* NULL unless pageweave is PyTorch's allocator. */
std::atomic<decltype(&pageweave_adapter_allocate_optional)> allocate_optional{nullptr};

std::atomic<bool> all_is_paged{false};

thread_local std::exception_ptr allocation_error;
thread_local uint64_t devices_saved_on;

/* A memory is a reference to a storage. */
Storage take_memory(void *memory) {
    return Storage::reclaim(static_cast<c10::StorageImpl *>(memory));
}

Storage new_storage(size_t size, c10::DataPtr data) {
    return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), size,
                                                 std::move(data), caching::get(), true);
}

/* An emptied storage has size 0, so that a weak reference to it meets an error and no crash. */
void swap_memory(c10::StorageImpl &first, c10::StorageImpl &second) {
    size_t size = first.nbytes();
    first.set_nbytes(second.nbytes());
    second.set_nbytes(size);
    c10::DataPtr data = first.set_data_ptr(c10::DataPtr(nullptr, first.device()));
    first.set_data_ptr_noswap(second.set_data_ptr(std::move(data)));
}

bool is_idle(const Record &record) {
    const Storage &storage = record.storage;
    /* A live object counts one weak reference to itself. The count is read on both sides of
     * Python's, since a thread may trade one for the other. */
    size_t references = storage.use_count();
    size_t weak = storage.get() == record.origin._unsafe_get_target() ? 2 : 1;
    return references == 1 + references_from_idle_python_object(*storage) &&
           storage.use_count() == references && storage.weak_use_count() == weak;
}

bool has_overflowed(const void *address) {
    pageweave_block_info block;
    return allocate_optional && pageweave_describe(address, &block, sizeof block) == PAGEWEAVE_OK &&
           block.overflowed;
}

/* Memory with another deleter has been shared with a process, or is copied on write. */
void *locate(Record &record, int only_if_idle) {
    if (!record.storage)
        return record.origin.expired() ? nullptr : &record;
    const c10::DataPtr &data = record.storage->data_ptr();
    bool movable = record.storage->nbytes() == record.size &&
                   data.get_deleter() == caching::get()->raw_deleter() &&
                   (!only_if_idle || (is_idle(record) && !has_overflowed(data.get())));
    return movable ? data.get() : nullptr;
}

void *attach(Record &record, void *memory) {
    Storage given = take_memory(memory);
    if (!record.storage) {
        std::swap(record.storage, given);
        std::lock_guard<std::mutex> guard(registry.lock);
        registry.let_go.erase(&record);
    } else if (given != record.storage) {
        swap_memory(*record.storage, *given);
    }
    return given.release();
}

void *detach(Record &record, int let_go) {
    if (!record.storage)
        return nullptr;
    if (is_idle(record)) {
        Storage taken = new_storage(0, c10::DataPtr(nullptr, record.device));
        swap_memory(*record.storage, *taken);
        return taken.release();
    }
    if (let_go && record.storage.get() == record.origin._unsafe_get_target()) {
        std::lock_guard<std::mutex> guard(registry.lock);
        registry.let_go[&record] = record.storage->data_ptr().get();
    }
    return let_go ? record.storage.release() : nullptr;
}

void *reclaim(Record &record) {
    Storage alive = record.origin.lock();
    return alive && alive->data_ptr() ? alive.release() : nullptr;
}

void record_on(void *address, c10::Device device, CUDAStream stream) {
    /* The allocators look for their own deleter, which must not run. */
    struct Borrowed {
        c10::DataPtr data;
        ~Borrowed() { data.release_context(); }
    } borrowed{{address, address, caching::get()->raw_deleter(), device}};
    caching::get()->recordStream(borrowed.data, stream);
}

int record_on_memory(Record &record, pageweave_stream stream, unsigned flags) {
    void *address = record.storage ? record.storage->data_ptr().get() : nullptr;
    c10::DeviceIndex device = record.device.index();
    /* By its handle alone, PyTorch cannot tell that a stream is one of its own. */
    bool recorded = !address || (allocate_optional && flags &&
                                 pageweave_record_stream(address, device, stream) == PAGEWEAVE_OK);
    if (!recorded)
        caching::get()->recordStream(record.storage->data_ptr(),
                                     c10::cuda::getStreamFromExternal(stream, device));
    return 1;
}

/* The stream is always the current one. */
void *allocate(size_t size, int index, pageweave_stream /*stream*/, unsigned flags) try {
    c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
    c10::DeviceGuard guard(device);
    if (!(flags & PAGEWEAVE_OPTIONAL) || !allocate_optional)
        return new_storage(size, caching::get()->allocate(size)).release();
    void *address = allocate_optional.load()(size, index);
    c10::DataPtr data(address, address, caching::get()->raw_deleter(), device);
    return address ? new_storage(size, std::move(data)).release() : nullptr;
} catch (...) {
    if (!(flags & PAGEWEAVE_OPTIONAL))
        allocation_error = std::current_exception();
    return nullptr;
}

/* No exception may pass through C, and for each of these a zero is a safe answer. */
template <auto function, typename... Arguments>
auto guarded(void *record, Arguments... arguments)
    -> decltype(function(std::declval<Record &>(), arguments...)) try {
    return function(*static_cast<Record *>(record), arguments...);
} catch (...) {
    return {};
}

std::shared_ptr<Record> record_for(const at::Tensor &tensor, bool &unchanged) {
    c10::StorageImpl *storage = tensor.storage().unsafeGetStorageImpl();
    std::optional<WeakTensor> saved(tensor.getIntrusivePtr());
    std::shared_ptr<Record> record, made;
    for (;;) {
        std::unique_lock<std::mutex> guard(registry.lock);
        std::weak_ptr<Record> &known = registry.records[storage];
        if (!(record = known.lock()))
            known = record = made;
        if (record) {
            unchanged = record->last_saved && record->last_version == tensor._version() &&
                        record->last_saved->_unsafe_get_target() == tensor.unsafeGetTensorImpl();
            std::swap(record->last_saved, saved);
            record->last_version = tensor._version();
            return record;
        }
        guard.unlock();
        made = std::make_shared<Record>(Storage::reclaim_copy(storage));
        check(pageweave_buffer_open(&made->buffer, manager_of(made->device.index()), made->size,
                                    made.get()));
    }
}

} // namespace

Record::~Record() {
    if (pageweave_buffer_close(buffer) != PAGEWEAVE_OK) {
        std::fprintf(stderr, "pageweave: a tensor is never freed, because %s\n",
                     pageweave_last_error());
        storage.release();
    }
    std::lock_guard<std::mutex> guard(registry.lock);
    registry.let_go.erase(this);
    auto found = registry.records.find(origin._unsafe_get_target());
    if (found != registry.records.end() && found->second.expired())
        registry.records.erase(found);
}

pageweave_manager *manager_of(c10::DeviceIndex device) {
    static std::array<std::atomic<pageweave_manager *>, 128> managers;
    if (pageweave_manager *open = managers.at(device))
        return open;
    if (caching::name() == "pageweave")
        allocate_optional = reinterpret_cast<decltype(&pageweave_adapter_allocate_optional)>(
            dlsym(RTLD_DEFAULT, "pageweave_adapter_allocate_optional"));
    const pageweave_owner owner{guarded<locate, int>,
                                guarded<attach, void *>,
                                guarded<detach, int>,
                                guarded<record_on_memory, pageweave_stream, unsigned>,
                                allocate,
                                guarded<reclaim>,
                                [](void *memory) { take_memory(memory); },
                                allocate_optional != nullptr,
                                nullptr};
    /* Of two threads that both open one, the later leaves its own empty. */
    pageweave_manager *opened = nullptr, *first = nullptr;
    check(pageweave_manager_open(&opened, device, &owner, sizeof owner));
    return managers.at(device).compare_exchange_strong(first, opened) ? opened : first;
}

void flush_saves() {
    for (c10::DeviceIndex device = 0; devices_saved_on; device++) {
        uint64_t bit = uint64_t{1} << device;
        if (std::exchange(devices_saved_on, devices_saved_on & ~bit) & bit)
            check(pageweave_manager_flush(manager_of(device),
                                          c10::cuda::getCurrentCUDAStream(device)));
    }
}

void leave_saves_to_paging() { all_is_paged = true; }

/* An external stream may be destroyed, so it cannot be watched. */
void note_stream_switch(CUDAStream from, CUDAStream to) {
    pageweave_switch_stream(to.device_index(), flags_for(from) ? from.stream() : nullptr,
                            flags_for(to) ? to.stream() : nullptr);
    std::vector<void *> addresses;
    std::unique_lock<std::mutex> guard(registry.lock);
    for (auto each = registry.let_go.begin(); each != registry.let_go.end();) {
        bool freed = each->first->origin.expired();
        if (!freed && each->first->device == to.device())
            addresses.push_back(each->second);
        each = freed ? registry.let_go.erase(each) : std::next(each);
    }
    guard.unlock();
    for (void *address : addresses) {
        try {
            record_on(address, to.device(), to);
        } catch (const c10::Error &) { /* NOLINT(bugprone-empty-catch): it was freed meanwhile */
        }
    }
}

at::Tensor alias_of(const at::Tensor &tensor) {
    /* A subclass has to detach itself. A dispatch mode has no business with a plain tensor's. */
    if (tensor.unsafeGetTensorImpl()->is_python_dispatch())
        return tensor.tensor_data();
    c10::impl::ExcludeDispatchKeyGuard no_python(c10::DispatchKey::Python);
    return tensor.tensor_data();
}

bool Save::can_move(const at::Tensor &tensor, pageweave_urgency urgency) {
    /* Below this, the calls cost more than the memory is worth. */
    constexpr size_t SMALLEST = 64 << 10;
    const auto *impl = tensor.unsafeGetTensorImpl();
    if (all_is_paged || !tensor.is_cuda() || typeid(*impl) != typeid(c10::TensorImpl) ||
        impl->is_python_dispatch() || !impl->has_storage())
        return false;
    /* A graph keeps its leaves alive. */
    const at::TensorBase &base = tensor.is_view() ? tensor._base() : tensor;
    const c10::StorageImpl *storage = impl->unsafe_storage().unsafeGetStorageImpl();
    if ((base.requires_grad() && base.is_leaf()) || storage->sym_nbytes().is_heap_allocated() ||
        storage->nbytes() < SMALLEST || storage->allocator() != caching::get() ||
        is_capturing(c10::cuda::getCurrentCUDAStream(tensor.device().index())))
        return false;
    /* Evicting from one of PyTorch's own pools would relieve no shortage. */
    pageweave_block_info block;
    return urgency != PAGEWEAVE_MOVE_WHEN_NEEDED ||
           pageweave_describe(storage->data(), &block, sizeof block) == PAGEWEAVE_OK;
}

Save::Save(const at::Tensor &tensor, pageweave_urgency urgency) : description_(alias_of(tensor)) {
    description_.unsafeGetTensorImpl()->release_resources();
    bool unchanged = false, recomputed = torch::autograd::get_current_graph_task_id() != -1;
    record_ = record_for(tensor, unchanged);
    /* Data that leaves only when idle has no copy yet, and may have been changed unseen. */
    unchanged = unchanged && urgency == PAGEWEAVE_MOVE_NOW;
    pageweave_save save{urgency, at::sequence_number::peek(),
                        (unchanged ? PAGEWEAVE_UNCHANGED : 0) |
                            (recomputed ? PAGEWEAVE_RECOMPUTED : 0)};
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(tensor.device().index());
    devices_saved_on |= uint64_t{1} << stream.device_index();
    counted_.reset(record_->buffer);
    check(pageweave_buffer_save(record_->buffer, save, stream, flags_for(stream)));
}

bool Save::is_storage_of(const c10::TensorImpl &tensor) const {
    return tensor.unsafe_storage().unsafeGetStorageImpl() == record_->origin._unsafe_get_target();
}

at::Tensor Save::acquire() {
    at::Tensor acquired = alias_of(description_);
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(record_->device.index());
    pageweave_status status = pageweave_buffer_acquire(record_->buffer, stream, flags_for(stream));
    if (auto error = std::exchange(allocation_error, nullptr))
        std::rethrow_exception(error);
    check(status);
    acquired.unsafeGetTensorImpl()->set_storage_keep_dtype(c10::Storage(record_->storage));
    check(pageweave_buffer_release(record_->buffer, stream, flags_for(stream)));
    return acquired;
}

} // namespace pageweave
