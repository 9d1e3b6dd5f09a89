#include "residency/owner.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cstdio>
#include <mutex>
#include <unordered_map>

#include "adapter.h"
#include "compat/versions.h"
#include "residency/streams.h"
#include "translate.h"

namespace pageweave {

using c10::cuda::CUDAStream;
using Storage = c10::intrusive_ptr<c10::StorageImpl>;

/* What all the saves of one storage share. */
class Record {
  public:
    explicit Record(const Storage &saved)
        : storage(saved), size(saved->nbytes()), device(saved->device()) {}
    Record(const Record &) = delete;
    Record &operator=(const Record &) = delete;
    ~Record();

    /* The script's own. Only its memory is ever swapped. */
    Storage storage;
    const size_t size;
    const c10::Device device;
    pageweave_buffer *buffer = nullptr;
    bool restored = false;
};

namespace {

/* Its lock is taken last. Nothing is freed under it, since that can call into Python. */
struct Registry {
    std::mutex lock;
    std::unordered_map<const c10::StorageImpl *, std::weak_ptr<Record>> records;
};

/* Never destroyed: graphs are freed until the very end of the process. */
Registry &registry = *new Registry; /* NOLINT(bugprone-unhandled-exception-at-new) */

/* NULL unless pageweave is PyTorch's allocator. */
std::atomic<decltype(&pageweave_adapter_allocate_optional)> allocate_optional{nullptr};

std::atomic<bool> all_is_paged{false};
ptrdiff_t weak_list_offset;

thread_local std::exception_ptr allocation_error;
thread_local uint64_t devices_saved_on, devices_with_inputs;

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

/* Python can get the storage back through a weak reference to its object. That is also how Python
 * marks a storage whose address has been taken. The list of those is read without Python's lock. */
bool has_weak_python_references(const c10::StorageImpl &storage) {
    const auto *object = reinterpret_cast<const char *>(python_object_of(storage));
    return object && *reinterpret_cast<void *const volatile *>(object + weak_list_offset);
}

bool is_idle(const Record &record) {
    const Storage &storage = record.storage;
    /* A live object counts one weak reference to itself. The count is read on both sides of
     * Python's, since a thread may trade one for the other. */
    size_t references = storage.use_count();
    return references == 1 + references_from_idle_python_object(*storage) &&
           storage.use_count() == references && storage.weak_use_count() == 1 &&
           !has_weak_python_references(*storage);
}

bool has_overflowed(const void *address) {
    pageweave_block_info block;
    return allocate_optional && pageweave_describe(address, &block, sizeof block) == PAGEWEAVE_OK &&
           block.overflowed;
}

/* Memory with another deleter has been shared with a process, or is copied on write. */
void *locate(Record &record, int only_if_idle) {
    const c10::DataPtr &data = record.storage->data_ptr();
    bool movable = record.storage->nbytes() == record.size &&
                   data.get_deleter() == caching::get()->raw_deleter() &&
                   (!only_if_idle || (is_idle(record) && !has_overflowed(data.get())));
    return movable ? data.get() : nullptr;
}

void *attach(Record &record, void *memory) {
    swap_memory(*record.storage, *static_cast<c10::StorageImpl *>(memory));
    record.restored = true;
    return memory;
}

/* Without `reclaim`, the library insists only on memory that it has not filled. */
void *detach(Record &record, int insists) {
    if (!insists && !is_idle(record))
        return nullptr;
    Storage taken = new_storage(0, c10::DataPtr(nullptr, record.device));
    swap_memory(*record.storage, *taken);
    return taken.release();
}

int record_on_memory(Record &record, pageweave_stream stream, unsigned flags) {
    void *address = record.storage->data_ptr().get();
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

std::shared_ptr<Record> record_for(const at::Tensor &tensor) {
    c10::StorageImpl *storage = tensor.storage().unsafeGetStorageImpl();
    std::shared_ptr<Record> record, made;
    for (;;) {
        std::unique_lock<std::mutex> guard(registry.lock);
        std::weak_ptr<Record> &known = registry.records[storage];
        if (!(record = known.lock()))
            known = record = made;
        if (record)
            return record;
        guard.unlock();
        made = std::make_shared<Record>(Storage::reclaim_copy(storage));
        check(pageweave_buffer_open(&made->buffer, manager_of(made->device.index()), made->size,
                                    made.get()));
    }
}

} // namespace

Record::~Record() {
    const c10::StorageImpl *key = storage.get();
    const char *failure = nullptr;
    if (pageweave_buffer_close(buffer) != PAGEWEAVE_OK)
        failure = pageweave_last_error();
    /* The script may have recorded any stream on the memory that the tensor had at first. */
    else if (restored)
        failure = reason_for_failure([&] { record_every_stream(storage->data_ptr()); });
    if (failure) {
        std::fprintf(stderr, "pageweave: a tensor is never freed, because %s\n", failure);
        storage.release();
    }
    std::lock_guard<std::mutex> guard(registry.lock);
    auto found = registry.records.find(key);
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
                                [](void *memory) { take_memory(memory); },
                                allocate_optional != nullptr,
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr};
    /* Of two threads that both open one, the later leaves its own empty. */
    pageweave_manager *opened = nullptr, *first = nullptr;
    check(pageweave_manager_open(&opened, device, &owner, sizeof owner));
    return managers.at(device).compare_exchange_strong(first, opened) ? opened : first;
}

uint64_t flush_saves() {
    uint64_t devices = std::exchange(devices_saved_on, 0);
    for (c10::DeviceIndex device = 0; device < 64; device++)
        if (devices >> device & 1)
            check(pageweave_manager_flush(manager_of(device), current_stream(device)));
    return std::exchange(devices_with_inputs, 0);
}

void leave_saves_to_paging() { all_is_paged = true; }

void set_weak_list_offset(ptrdiff_t offset) { weak_list_offset = offset; }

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
    bool recomputed = torch::autograd::get_current_graph_task_id() != -1;
    record_ = record_for(tensor);
    pageweave_save save{urgency, at::sequence_number::peek(),
                        recomputed ? PAGEWEAVE_RECOMPUTED : 0};
    CUDAStream stream = current_stream(tensor.device().index());
    devices_saved_on |= uint64_t{1} << stream.device_index();
    devices_with_inputs |= uint64_t{urgency == PAGEWEAVE_MOVE_NOW} << stream.device_index();
    counted_.reset(record_->buffer);
    check(pageweave_buffer_save(record_->buffer, save, stream, flags_for(stream)));
}

at::Tensor Save::acquire() {
    at::Tensor acquired = alias_of(description_);
    CUDAStream stream = current_stream(record_->device.index());
    pageweave_status status = pageweave_buffer_acquire(record_->buffer, stream, flags_for(stream));
    if (auto error = std::exchange(allocation_error, nullptr))
        std::rethrow_exception(error);
    check(status);
    acquired.unsafeGetTensorImpl()->set_storage_keep_dtype(c10::Storage(record_->storage));
    check(pageweave_buffer_release(record_->buffer, stream, flags_for(stream)));
    return acquired;
}

} // namespace pageweave
