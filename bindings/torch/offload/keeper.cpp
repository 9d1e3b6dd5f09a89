#include "keeper.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>
#include <unordered_map>

#include "adapter.h"
#include "allocator/blocks.h"
#include "compat/versions.h"
#include "translate.h"

namespace pageweave {

/* Memory is allocated and freed only with `lock` released, since both can call into Python. */
struct Record {
    std::mutex lock;
    c10::StorageImpl *storage = nullptr; /* kept alive by the saves, and NULL after the last */
    size_t size = 0, saves = 0;
    pageweave_ledger *ledger = nullptr;
    pageweave_parcel *parcel = nullptr;
    c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    c10::DataPtr incoming; /* being filled, and given to the storage only once that is sure */
    bool away = false;
};

namespace {

struct Registry {
    std::mutex lock;                                               /* taken after a record's */
    std::unordered_map<uint64_t, std::shared_ptr<Record>> records; /* by tag */
    std::unordered_map<int, pageweave_ledger *> ledgers;
};

/* Never destroyed: graphs are freed until the very end of the process. */
Registry &registry = *new Registry; /* NOLINT(bugprone-unhandled-exception-at-new) */

uint64_t tag_of(const c10::StorageImpl *storage) { return reinterpret_cast<uintptr_t>(storage); }

std::shared_ptr<Record> find_record(uint64_t tag) {
    std::lock_guard<std::mutex> guard(registry.lock);
    auto found = registry.records.find(tag);
    return found == registry.records.end() ? nullptr : found->second;
}

bool is_on_card(const c10::DataPtr &data) {
    pageweave_block_info block;
    return data.get_deleter() == caching::get()->raw_deleter() &&
           data.get() == data.get_context() &&
           pageweave_describe(data.get(), &block, sizeof block) == PAGEWEAVE_OK &&
           !block.overflowed;
}

bool only_saves_refer_to(const Record &record) {
    auto storage =
        c10::intrusive_ptr<c10::StorageImpl>::unsafe_reclaim_from_nonowning(record.storage);
    /* This pointer is one reference, and a live object counts one weak reference to itself. The
     * count is read on both sides of Python's, since a thread may trade one for the other. */
    size_t references = storage.use_count();
    return references == record.saves + 1 + references_from_idle_python_object(*storage) &&
           storage.use_count() == references && storage.weak_use_count() == 1;
}

void send_if_idle(Record &record) {
    const c10::DataPtr &data = record.storage->data_ptr();
    if (!only_saves_refer_to(record) || record.storage->nbytes() != record.size ||
        !is_on_card(data))
        return;
    /* The block may belong to another stream than the one that will wait for the copy. */
    if (record_stream(data.get(), record.stream) == PAGEWEAVE_OK)
        pageweave_parcel_send(record.parcel, data.get(), record.stream);
}

/* Returns the memory to free. */
c10::DataPtr release(Record &record) {
    if (pageweave_parcel_release(record.parcel) != PAGEWEAVE_OK)
        return {};
    if (record.away)
        return std::exchange(record.incoming, {});
    record.away = true;
    return record.storage->set_data_ptr(c10::DataPtr(nullptr, record.stream.device()));
}

void fetch(Record &record, c10::DataPtr &target) {
    if (target && record.away && !record.incoming &&
        pageweave_parcel_fetch(record.parcel, target.get(),
                               c10::cuda::getCurrentCUDAStream(target.device().index())) ==
            PAGEWEAVE_OK)
        record.incoming = std::move(target);
}

/* An errand that fails leaves the data where it is, which is all that can be done about it. */
void attend(Record &record, pageweave_errand errand) {
    c10::DataPtr memory;
    std::unique_lock<std::mutex> guard(record.lock);
    if (errand == PAGEWEAVE_FETCH) {
        c10::Device device = record.stream.device();
        guard.unlock();
        void *pointer = pageweave_adapter_allocate_optional(record.size, device.index());
        memory = c10::DataPtr(pointer, pointer, caching::get()->raw_deleter(), device);
        guard.lock();
    }
    if (!record.storage)
        return;
    if (errand == PAGEWEAVE_FETCH)
        fetch(record, memory);
    else if (errand == PAGEWEAVE_RELEASE)
        memory = release(record);
    else
        send_if_idle(record);
}

void run_errands(pageweave_ledger *ledger) {
    uint64_t tag = 0;
    while (pageweave_errand errand = pageweave_next_errand(ledger, &tag))
        if (auto record = find_record(tag))
            attend(*record, errand);
}

/* Throws rather than fail, and then leaves nothing behind. */
std::shared_ptr<Record> record_for(c10::StorageImpl *storage) {
    std::lock_guard<std::mutex> guard(registry.lock);
    auto found = registry.records.find(tag_of(storage));
    if (found != registry.records.end())
        return found->second;

    int device = storage->device().index();
    pageweave_ledger *&ledger = registry.ledgers[device];
    if (!ledger) {
        check(pageweave_ledger_open(&ledger, device));
        pageweave_ledger_answer_shortages(ledger, run_errands);
    }
    auto record = std::make_shared<Record>();
    record->storage = storage;
    record->size = storage->nbytes();
    record->ledger = ledger;
    check(pageweave_parcel_open(&record->parcel, ledger, record->size, tag_of(storage)));
    return registry.records[tag_of(storage)] = record;
}

} // namespace

at::Tensor alias_of(const at::Tensor &tensor) {
    /* A subclass has to detach itself. A dispatch mode has no business with a plain tensor's. */
    if (tensor.unsafeGetTensorImpl()->is_python_dispatch())
        return tensor.tensor_data();
    c10::impl::ExcludeDispatchKeyGuard no_python(c10::DispatchKey::Python);
    return tensor.tensor_data();
}

bool Save::can_keep(const at::Tensor &tensor) {
    constexpr size_t SMALLEST = 64 << 10;
    const auto *impl = tensor.unsafeGetTensorImpl();
    if (!tensor.is_cuda() || typeid(*impl) != typeid(c10::TensorImpl) ||
        impl->is_python_dispatch() || !impl->has_storage())
        return false;
    const c10::StorageImpl *storage = impl->unsafe_storage().unsafeGetStorageImpl();
    if (storage->sym_nbytes().is_heap_allocated() || storage->nbytes() < SMALLEST)
        return false;
    pageweave_block_info block;
    return storage->allocator() == caching::get() &&
           !is_capturing(c10::cuda::getCurrentCUDAStream(tensor.device().index())) &&
           pageweave_describe(storage->data(), &block, sizeof block) == PAGEWEAVE_OK;
}

Save::Save(const at::Tensor &tensor) : alias_(alias_of(tensor)) {
    for (bool joined = false; !joined;) {
        record_ = record_for(tensor.storage().unsafeGetStorageImpl());
        std::lock_guard<std::mutex> guard(record_->lock);
        /* Another thread may just have dropped the last save. */
        if (!record_->storage)
            continue;
        joined = true;
        record_->saves++;
        record_->stream = c10::cuda::getCurrentCUDAStream(tensor.device().index());
        bool recomputed = torch::autograd::get_current_graph_task_id() != -1;
        pageweave_parcel_save(record_->parcel, PAGEWEAVE_MOVE_WHEN_NEEDED,
                              at::sequence_number::peek(), recomputed ? PAGEWEAVE_RECOMPUTED : 0);
    }
    run_errands(record_->ledger);
}

Save::~Save() {
    c10::DataPtr incoming;
    std::lock_guard<std::mutex> guard(record_->lock);
    if (--record_->saves)
        return;
    pageweave_parcel_close(record_->parcel);
    incoming = std::move(record_->incoming);
    std::lock_guard<std::mutex> registry_guard(registry.lock);
    registry.records.erase(tag_of(std::exchange(record_->storage, nullptr)));
}

at::Tensor Save::claim() {
    Record &record = *record_;
    /* From here on the storage is not idle, so nothing more can be sent. */
    at::Tensor claimed = alias_of(alias_);
    c10::DeviceGuard device_guard(claimed.device());
    auto stream = c10::cuda::getCurrentCUDAStream();
    c10::DataPtr memory;
    std::unique_lock<std::mutex> guard(record.lock);
    while (record.away && !record.incoming) {
        guard.unlock();
        memory = caching::get()->allocate(record.size);
        guard.lock();
        if (record.away && !record.incoming)
            record.incoming = std::move(memory);
    }
    check(pageweave_parcel_claim(record.parcel, record.incoming.get(), stream));
    if (record.incoming) {
        caching::get()->recordStream(record.incoming, stream);
        record.storage->set_data_ptr_noswap(std::exchange(record.incoming, {}));
        record.away = false;
    }
    record.stream = stream;
    guard.unlock();
    run_errands(record.ledger);
    return claimed;
}

} // namespace pageweave
