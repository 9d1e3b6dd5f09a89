#include "allocator/blocks.h"

#include <atomic>
#include <mutex>

#include "adapter.h"
#include "allocator/caller.h"
#include "allocator/history.h"
#include "allocator/pools.h"
#include "allocator/uncached.h"
#include "compat/python.h"
#include "translate.h"

namespace pageweave {
namespace {

using c10::DeviceIndex;

std::mutex observers_lock;
/* Never destroyed, since they hold Python objects. */
auto &observers = *new std::vector<caching::OutOfMemoryObserver>; /* NOLINT(bugprone-unhandled-*) */

/* Given a buffer's address and size, it overwrites the library's message with one with advice. */
std::atomic<PyObject *> explainer{nullptr};

int raise_in_script(void *exception) {
    python::Object raised(static_cast<PyObject *>(exception));
    PyErr_SetObject(PYTHON_ATTRIBUTE(raised.get(), __class__).get(), raised.get());
    return -1;
}

/* Python runs a signal's handler in the next code that it meets, which may be ours. What the
 * handler raises, such as KeyboardInterrupt, is meant for the script and must not be lost. */
void call_explainer(intptr_t buffer, intptr_t size) {
    bool is_signal = PyErr_CheckSignals() != 0;
    if (!is_signal && python::Object(PyObject_CallFunction(explainer, "nn", buffer, size)))
        return;
    if (!is_signal && PyErr_ExceptionMatches(PyExc_Exception))
        return PyErr_WriteUnraisable(explainer);
    PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_DecRef(type);
    Py_DecRef(traceback);
    Py_AddPendingCall(raise_in_script, value);
}

bool is_watched() {
    return history::enabled.load(std::memory_order_relaxed) || c10::memoryProfilingEnabled() ||
           c10::impl::GPUTrace::get_trace();
}

void report_to_profiler(void *pointer, int64_t change, int device) {
    auto stats = device_stats(static_cast<DeviceIndex>(device));
    c10::reportMemoryUsageToProfiler(pointer, change, stats.allocated_bytes[PAGEWEAVE_ALL].current,
                                     stats.held_bytes[PAGEWEAVE_ALL].current,
                                     c10::Device(c10::kCUDA, static_cast<DeviceIndex>(device)));
}

std::optional<pageweave_block_info> describe_on_gpu(const void *pointer) {
    auto block = describe(pointer);
    return block && !block->overflowed ? block : std::nullopt;
}

[[gnu::noinline]] void report_allocation(void *pointer) {
    trace_memory(pointer, true);
    auto block = describe_on_gpu(pointer);
    if (block && history::enabled)
        history::note_allocation(pointer, *block);
    if (block)
        report_to_profiler(pointer, static_cast<int64_t>(block->size), block->device);
}

void notify_observers(size_t size, DeviceIndex device, cudaStream_t stream) {
    std::unique_lock<std::mutex> guard(observers_lock);
    auto listeners = observers;
    guard.unlock();
    size_t free = 0, total = 0;
    if (history::enabled || !listeners.empty())
        C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    if (history::enabled)
        history::note_failure(device, size, free, stream);
    for (const auto &listener : listeners)
        listener(device, size, total, free);
}

[[noreturn]] void run_out(size_t size, DeviceIndex device, cudaStream_t stream,
                          const std::string &error) {
    std::string message = explain_shortage(error);
    auto stats = device_stats(device);
    c10::reportOutOfMemoryToProfiler(
        static_cast<int64_t>(size), stats.allocated_bytes[PAGEWEAVE_ALL].current,
        stats.held_bytes[PAGEWEAVE_ALL].current, c10::Device(c10::kCUDA, device));
    notify_observers(size, device, stream);
    C10_THROW_ERROR(OutOfMemoryError, message);
}

/* PyTorch's allocator cannot evict. A request of ours does, and its pages then go to the driver. */
void evict_for_pool(size_t size, DeviceIndex device, cudaStream_t stream) {
    /* What that allocator rounds a request up to at most, and one of our pages. */
    constexpr size_t ROUNDING = 28 << 20;
    void *room = nullptr;
    if (pageweave_allocate(&room, size + ROUNDING, device, stream, 0) == PAGEWEAVE_OK)
        check(pageweave_release(room));
}

[[noreturn]] void refuse_graph(const c10::Error &error, DeviceIndex device) {
    std::string message = error.what_without_backtrace();
    message += "\npageweave: the tensors that a CUDA graph makes cannot be paged, and do not fit. ";
    if (paging_hooks()->graph_failed(device))
        message += "If you capture it again, all other tensors will make way first. ";
    C10_THROW_ERROR(OutOfMemoryError,
                    message + "Delete the graph and run the code without one, or capture a smaller "
                              "part of it. For torch.compile, leave out mode=\"reduce-overhead\".");
}

[[gnu::noinline]] void *allocate_natively(size_t size, DeviceIndex device, cudaStream_t stream) {
    for (int attempt = 0;; attempt++) {
        try {
            return pools::allocate(size, device, stream);
        } catch (const c10::OutOfMemoryError &error) {
            if (pools::capture() || attempt == (paging_hooks() ? 2 : 1)) {
                notify_observers(size, device, stream);
                if (paging_hooks() && pools::capture())
                    refuse_graph(error, device);
                throw;
            }
        }
        if (attempt)
            evict_for_pool(size, device, stream);
        check(pageweave_empty_cache());
    }
}

[[gnu::noinline]] void release_elsewhere(void *pointer, pageweave_status status) {
    if (status == PAGEWEAVE_INVALID_ARGUMENT && uncached::owns(pointer))
        return uncached::release(pointer);
    if (status == PAGEWEAVE_INVALID_ARGUMENT && pools::native_used)
        return pools::native->raw_delete(pointer);
    check(status);
}

void release_quietly(void *pointer) {
    pageweave_status status = pageweave_release(pointer);
    if (status != PAGEWEAVE_OK)
        release_elsewhere(pointer, status);
}

[[gnu::noinline]] void release_and_report(void *pointer) {
    auto block = describe(pointer);
    /* First, since another thread may get the address next. */
    if (block)
        trace_memory(pointer, false);
    if (block && block->overflowed)
        block.reset();
    if (block && history::enabled)
        history::note_free(pointer, *block);
    release_quietly(pointer);
    if (block)
        report_to_profiler(pointer, -static_cast<int64_t>(block->size), block->device);
}

void release_now(void *pointer) {
    is_watched() ? release_and_report(pointer) : release_quietly(pointer);
}

[[gnu::noinline]] void *borrow_or_throw(pageweave_status status, size_t size, DeviceIndex device,
                                        cudaStream_t stream) {
    if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        check(status);
    /* Copied, because borrowing calls the library. */
    std::string message = pageweave_last_error();
    if (void *lent = pools::borrow(size, device, stream))
        return lent;
    run_out(size, device, stream, message);
}

} // namespace

ADAPTER_EXPORT void pageweave_adapter_set_explainer(PyObject *given) { explainer = given; }

std::string explain_shortage(std::string error) {
    constexpr size_t CAPACITY = 64 << 10;
    if (!explainer || !Py_IsInitialized() || is_cudnn_trial())
        return error;
    error.resize(CAPACITY + 1);
    int state = PyGILState_Ensure();
    call_explainer(reinterpret_cast<intptr_t>(error.data()), CAPACITY);
    PyGILState_Release(state);
    return error.substr(0, error.find('\0'));
}

std::optional<pageweave_block_info> describe(const void *pointer) {
    pageweave_block_info block;
    if (pageweave_describe(pointer, &block, sizeof block) != PAGEWEAVE_OK)
        return std::nullopt;
    return block;
}

pageweave_device_stats device_stats(DeviceIndex device) {
    pageweave_device_stats stats;
    pageweave_get_device_stats(device, &stats, sizeof stats);
    return stats;
}

void make_context_current(DeviceIndex device) {
    thread_local uint64_t done = 0;
    size_t free = 0, total = 0;
    /* Any call of the runtime's that needs a context would do. A capture allows this one. */
    if (!(done >> device & 1) && cudaMemGetInfo(&free, &total) == cudaSuccess)
        done |= uint64_t{1} << device;
}

void add_out_of_memory_observer(caching::OutOfMemoryObserver observer) {
    std::lock_guard<std::mutex> guard(observers_lock);
    observers.push_back(std::move(observer));
}

void *allocate_block(size_t size, DeviceIndex device, cudaStream_t stream, unsigned flags) {
    if (pools::open_count.load(std::memory_order_relaxed) && pools::wants(device, stream))
        return allocate_natively(size, device, stream);
    void *pointer = nullptr;
    pageweave_status status = pageweave_allocate(&pointer, size, device, stream, flags);
    if (status != PAGEWEAVE_OK)
        return borrow_or_throw(status, size, device, stream);
    if (pointer)
        make_context_current(device);
    if (const PagingHooks *paging = paging_hooks())
        paging->allocated(pointer, size);
    return adopt_block(pointer);
}

void release_block(void *pointer) {
    bool put_off = pools::open_count.load(std::memory_order_relaxed) && describe(pointer) &&
                   pools::after_capture(release_now, pointer);
    if (!put_off)
        release_now(pointer);
}

void *adopt_block(void *pointer) {
    if (is_watched())
        report_allocation(pointer);
    return pointer;
}

void *allocate_from_heap(size_t size, int device, cudaStream_t stream, unsigned flags) {
    void *pointer = nullptr;
    pageweave_status status = pageweave_allocate(&pointer, size, device, stream, flags);
    if (status != PAGEWEAVE_OK && flags & PAGEWEAVE_OPTIONAL)
        return nullptr;
    if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        run_out(size, static_cast<DeviceIndex>(device), stream, pageweave_last_error());
    check(status);
    return adopt_block(pointer);
}

} // namespace pageweave
