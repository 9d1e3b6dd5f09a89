#include "residency/saved.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cstdio>
#include <mutex>
#include <unordered_map>

#include "compat/versions.h"
#include "residency/owner.h"
#include "residency/streams.h"
#include "translate.h"

namespace pageweave {

using c10::cuda::CUDAStream;
using Storage = c10::intrusive_ptr<c10::StorageImpl>;

/* What all the saves of one storage share. */
class SavedStorage final : public Owned {
  public:
    static std::shared_ptr<SavedStorage> of(c10::StorageImpl &storage);

    explicit SavedStorage(c10::StorageImpl &storage)
        : Owned(storage), storage_(Storage::reclaim_copy(&storage)) {
        check(open_buffer());
    }
    ~SavedStorage();

    pageweave_buffer *buffer() const { return buffer_; }

    /* Gives the tensor this storage, ready for the current stream. */
    void acquire_for(c10::TensorImpl &tensor);

  private:
    void *memory() override;
    bool is_idle() override;
    void *replace_memory(void *memory) override;

    /* The script's own. Only its memory is ever swapped. */
    Storage storage_;
    bool was_restored_ = false;
};

namespace {

/* Its lock is taken last. Nothing is freed under it, since that can call into Python. */
struct Registry {
    std::mutex lock;
    std::unordered_map<const c10::StorageImpl *, std::weak_ptr<SavedStorage>> storages;
};

/* Never destroyed: graphs are freed until the very end of the process. */
Registry &registry = *new Registry; /* NOLINT(bugprone-unhandled-exception-at-new) */

ptrdiff_t weak_list_offset;
thread_local uint64_t devices_saved_on, devices_with_inputs;

/* Python can get the storage back through a weak reference to its object. That is also how Python
 * marks a storage whose address has been taken. The list of those is read without Python's lock. */
bool has_weak_python_references(const c10::StorageImpl &storage) {
    const auto *object = reinterpret_cast<const char *>(python_object_of(storage));
    return object && *reinterpret_cast<void *const volatile *>(object + weak_list_offset);
}

bool has_overflowed(const void *address) {
    pageweave_block_info block;
    return allocator_services() &&
           pageweave_describe(address, &block, sizeof block) == PAGEWEAVE_OK && block.overflowed;
}

} // namespace

/* Memory with another deleter has been shared with a process, or is copied on write. */
void *SavedStorage::memory() {
    const c10::DataPtr &data = storage_->data_ptr();
    bool is_as_saved =
        storage_->nbytes() == size_ && data.get_deleter() == caching::get()->raw_deleter();
    return is_as_saved ? data.get() : nullptr;
}

bool SavedStorage::is_idle() {
    /* A live object counts one weak reference to itself. The count is read on both sides of
     * Python's, since a thread may trade one for the other. */
    size_t references = storage_.use_count();
    return references == 1 + references_from_idle_python_object(*storage_) &&
           storage_.use_count() == references && storage_.weak_use_count() == 1 &&
           !has_weak_python_references(*storage_) && !has_overflowed(storage_->data_ptr().get());
}

/* An emptied storage has size 0, so that a weak reference to it meets an error and no crash. */
void *SavedStorage::replace_memory(void *memory) {
    c10::DataPtr data(memory, memory, caching::get()->raw_deleter(), storage_->device());
    void *before = pointer_of(*storage_).release_context();
    storage_->set_nbytes(memory ? size_ : 0);
    storage_->set_data_ptr_noswap(std::move(data));
    was_restored_ |= memory != nullptr;
    return before;
}

std::shared_ptr<SavedStorage> SavedStorage::of(c10::StorageImpl &storage) {
    std::shared_ptr<SavedStorage> found, made;
    for (;;) {
        std::unique_lock<std::mutex> guard(registry.lock);
        std::weak_ptr<SavedStorage> &known = registry.storages[&storage];
        if (!(found = known.lock()))
            known = found = made;
        if (found)
            return found;
        guard.unlock();
        made = std::make_shared<SavedStorage>(storage);
    }
}

SavedStorage::~SavedStorage() {
    const c10::StorageImpl *key = storage_.get();
    bool may_free = close_buffer();
    /* The script may have recorded any stream on the memory that the tensor had at first. */
    const char *failure =
        may_free && was_restored_
            ? reason_for_failure([&] { record_every_stream(storage_->data_ptr()); })
            : nullptr;
    if (failure)
        std::fprintf(stderr, "pageweave: a tensor is never freed, because %s\n", failure);
    if (failure || !may_free)
        storage_.release();
    std::lock_guard<std::mutex> guard(registry.lock);
    auto found = registry.storages.find(key);
    if (found != registry.storages.end() && found->second.expired())
        registry.storages.erase(found);
}

void SavedStorage::acquire_for(c10::TensorImpl &tensor) {
    CUDAStream stream = current_stream(device_);
    check_fetch(pageweave_buffer_acquire(buffer_, stream, flags_for(stream)));
    tensor.set_storage_keep_dtype(c10::Storage(storage_));
    check(pageweave_buffer_release(buffer_, stream, flags_for(stream)));
}

uint64_t flush_saves() {
    uint64_t devices = std::exchange(devices_saved_on, 0);
    for (c10::DeviceIndex device = 0; device < 64; device++)
        if (devices >> device & 1)
            check(pageweave_manager_flush(manager_of(device), current_stream(device)));
    return std::exchange(devices_with_inputs, 0);
}

void set_weak_list_offset(ptrdiff_t offset) { weak_list_offset = offset; }

at::Tensor alias_of(const at::Tensor &tensor) {
    /* A subclass has to detach itself. A dispatch mode has no business with a plain tensor's. */
    if (tensor.unsafeGetTensorImpl()->is_python_dispatch())
        return tensor.tensor_data();
    c10::impl::ExcludeDispatchKeyGuard no_python(c10::DispatchKey::Python);
    return tensor.tensor_data();
}

bool Save::can_move(const at::Tensor &tensor, pageweave_urgency urgency) {
    const auto *impl = tensor.unsafeGetTensorImpl();
    if (is_paging() || !tensor.is_cuda() || typeid(*impl) != typeid(c10::TensorImpl) ||
        impl->is_python_dispatch() || !impl->has_storage())
        return false;
    /* A graph keeps its leaves alive. */
    const at::TensorBase &base = tensor.is_view() ? tensor._base() : tensor;
    const c10::StorageImpl *storage = impl->unsafe_storage().unsafeGetStorageImpl();
    if ((base.requires_grad() && base.is_leaf()) || storage->sym_nbytes().is_heap_allocated() ||
        storage->nbytes() < PAGEWEAVE_SMALLEST_MOVED || storage->allocator() != caching::get() ||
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
    storage_ = SavedStorage::of(*tensor.storage().unsafeGetStorageImpl());
    pageweave_save save{urgency, at::sequence_number::peek(),
                        recomputed ? PAGEWEAVE_RECOMPUTED : 0};
    CUDAStream stream = current_stream(tensor.device().index());
    devices_saved_on |= uint64_t{1} << stream.device_index();
    devices_with_inputs |= uint64_t{urgency == PAGEWEAVE_MOVE_NOW} << stream.device_index();
    counted_.reset(storage_->buffer());
    check(pageweave_buffer_save(storage_->buffer(), save, stream, flags_for(stream)));
}

at::Tensor Save::acquire() {
    at::Tensor acquired = alias_of(description_);
    storage_->acquire_for(*acquired.unsafeGetTensorImpl());
    return acquired;
}

} // namespace pageweave
