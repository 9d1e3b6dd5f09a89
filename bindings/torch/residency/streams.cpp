#include "residency/streams.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <vector>

#include "compat/libraries.h"
#include "compat/patches.h"
#include "compat/versions.h"
#include "translate.h"

namespace pageweave {
namespace {

using c10::cuda::CUDAStream;

struct UsedStreams {
    std::mutex lock;
    std::vector<CUDAStream> streams;
};

/* Never destroyed: graphs are freed until the very end of the process. */
UsedStreams &used_streams = *new UsedStreams; /* NOLINT(bugprone-unhandled-exception-at-new) */

/* What the library takes to be this thread's streams. A thread that ends leaves them. */
struct ReportedStreams {
    std::array<pageweave_stream, 128> of_device{};
    ~ReportedStreams() {
        for (size_t device = 0; device < of_device.size(); device++)
            if (pageweave_stream left = std::exchange(of_device[device], nullptr))
                pageweave_switch_stream(static_cast<int>(device), left, nullptr);
    }
};
thread_local ReportedStreams reported_streams;

/* A bit for each on which any stream may be at work, since code has run before it was watched. */
std::atomic<uint64_t> unwatched_devices{~uint64_t{0}};

void note_current(CUDAStream stream) {
    /* An external stream may be destroyed at any time, so its handle is not kept. */
    bool permanent = flags_for(stream) || !stream.stream();
    pageweave_stream now = permanent ? stream.stream() : PAGEWEAVE_UNKNOWN_STREAM;
    pageweave_stream before =
        std::exchange(reported_streams.of_device.at(stream.device_index()), now);
    if (before == now)
        return;
    pageweave_switch_stream(stream.device_index(), before, now);
    std::lock_guard<std::mutex> guard(used_streams.lock);
    auto &streams = used_streams.streams;
    if (permanent && now && std::find(streams.begin(), streams.end(), stream) == streams.end())
        streams.push_back(stream);
}

/* Not called by its name, since this library's import is changed like any other's. */
void (*original_set_stream)(CUDAStream);
std::string &set_stream_symbol = *new std::string; /* NOLINT(bugprone-unhandled-*) */

void set_stream(CUDAStream to) {
    CUDAStream from = c10::cuda::getCurrentCUDAStream(to.device_index());
    original_set_stream(to);
    if (from != to) {
        note_current(from);
        note_current(to);
    }
}

const Patch stream_patch("c10::cuda::setCurrentCUDAStream", [](const char *symbol, PyObject *) {
    original_set_stream = reinterpret_cast<void (*)(CUDAStream)>(find_symbol(symbol));
    set_stream_symbol = symbol;
    return imports("libtorch_python", symbol, reinterpret_cast<void *>(set_stream));
});

/* Extends that patch to other libraries. Returns whether a switch may have gone unseen since the
 * last call, which is always so once a library could not be patched. */
bool watch_new_libraries() {
    static std::atomic<bool> has_failed{false};
    bool has_found = false;
    for (const std::string &library : newly_loaded_libraries()) {
        /* Collectives, which switch from there, record their streams on their tensors. */
        if (library.rfind("/libtorch_cuda", 0) == 0)
            continue;
        auto writes = any_imports(library.c_str(), set_stream_symbol.c_str(),
                                  reinterpret_cast<void *>(set_stream));
        has_found |= !writes.empty();
        if (!exchange_all(writes) && !has_failed.exchange(true))
            std::fprintf(stderr,
                         "pageweave: offload waits for the whole GPU, because the streams of %s "
                         "cannot be watched\n",
                         library.c_str() + 1);
    }
    return has_found || has_failed;
}

} // namespace

CUDAStream current_stream(c10::DeviceIndex device) {
    if (watch_new_libraries())
        unwatched_devices = ~uint64_t{0};
    uint64_t bit = uint64_t{1} << device;
    if (unwatched_devices & bit && unwatched_devices.fetch_and(~bit) & bit) {
        pageweave_switch_stream(device, nullptr, PAGEWEAVE_UNKNOWN_STREAM);
        pageweave_switch_stream(device, PAGEWEAVE_UNKNOWN_STREAM, nullptr);
    }
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    note_current(stream);
    return stream;
}

void record_every_stream(const c10::DataPtr &data) {
    std::unique_lock<std::mutex> guard(used_streams.lock);
    std::vector<CUDAStream> streams = used_streams.streams;
    guard.unlock();
    if (!data)
        return;
    streams.push_back(c10::cuda::getDefaultCUDAStream(data.device().index()));
    for (CUDAStream stream : streams)
        if (stream.device() == data.device())
            caching::get()->recordStream(data, stream);
}

} // namespace pageweave
