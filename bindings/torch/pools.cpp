#include "pools.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

namespace pageweave::pools {
namespace {

struct Opening {
    c10::DeviceIndex device;
    PoolId pool;
    std::function<bool(cudaStream_t)> filter;
    cudaStream_t stream; /* a capture, if this is for one, begins on it */
};

struct Pool {
    int users = 0;
    int64_t last_serial = 0; /* of our blocks, when the latest capture ended */
    std::vector<std::function<void()>> at_end;
};

struct State {
    std::recursive_mutex lock;
    std::vector<Opening> openings;
    std::map<std::pair<c10::DeviceIndex, PoolId>, Pool> pools;
    std::vector<std::pair<void (*)(void *), void *>> put_off;
};

/* Never destroyed: graphs are freed until the very end of the process. */
State &state = *new State; /* NOLINT(bugprone-unhandled-exception-at-new) */

using Guard = std::unique_lock<std::recursive_mutex>;

bool is_captured(const Opening &opening) {
    cudaStreamCaptureStatus status{};
    /* The default stream cannot be captured. */
    if (opening.stream && cudaStreamIsCapturing(opening.stream, &status) != cudaSuccess)
        cudaGetLastError();
    return status != cudaStreamCaptureStatusNone;
}

} // namespace

void begin(c10::DeviceIndex device, PoolId pool, std::function<bool(cudaStream_t)> filter) {
    native->beginAllocateToPool(device, pool, filter);
    Guard guard(state.lock);
    state.openings.push_back(
        {device, pool, std::move(filter), c10::cuda::getCurrentCUDAStream(device)});
    retain(device, pool);
    native_used = true;
    open_count++;
}

void end(c10::DeviceIndex device, PoolId pool) {
    native->endAllocateToPool(device, pool);
    Guard guard(state.lock);
    auto found = std::find_if(state.openings.begin(), state.openings.end(), [&](const auto &each) {
        return each.device == device && each.pool == pool;
    });
    if (found == state.openings.end())
        return;
    pageweave_device_stats stats;
    pageweave_get_device_stats(device, &stats, sizeof stats);
    if (found->stream)
        state.pools[{device, pool}].last_serial = stats.last_serial;
    state.openings.erase(found);
    open_count--;
    if (capture())
        return;
    auto due = std::exchange(state.put_off, {});
    guard.unlock();
    for (auto [action, pointer] : due)
        action(pointer);
}

void retain(c10::DeviceIndex device, PoolId pool) {
    Guard guard(state.lock);
    state.pools[{device, pool}].users++;
}

void release(c10::DeviceIndex device, PoolId pool) {
    native->releasePool(device, pool);
    Guard guard(state.lock);
    auto found = state.pools.find({device, pool});
    if (found == state.pools.end() || --found->second.users)
        return;
    auto due = std::move(found->second.at_end);
    state.pools.erase(found);
    guard.unlock();
    for (const auto &action : due)
        action();
}

std::optional<PoolId> capture() {
    if (!open_count.load(std::memory_order_relaxed))
        return std::nullopt;
    Guard guard(state.lock);
    auto found = std::find_if(state.openings.rbegin(), state.openings.rend(), is_captured);
    return found == state.openings.rend() ? std::nullopt : std::optional(found->pool);
}

bool wants(c10::DeviceIndex device, cudaStream_t stream) {
    if (!open_count.load(std::memory_order_relaxed))
        return false;
    Guard guard(state.lock);
    return capture() ||
           std::any_of(state.openings.begin(), state.openings.end(), [&](const auto &each) {
               return each.device == device && each.filter(stream);
           });
}

bool after_capture(void (*action)(void *), void *pointer) {
    if (!open_count.load(std::memory_order_relaxed))
        return false;
    Guard guard(state.lock);
    if (!capture())
        return false;
    state.put_off.emplace_back(action, pointer);
    return true;
}

bool after_graphs(PoolId pool, std::function<void()> action) {
    Guard guard(state.lock);
    auto found = std::find_if(state.pools.begin(), state.pools.end(),
                              [&](const auto &each) { return each.first.second == pool; });
    if (found != state.pools.end())
        found->second.at_end.push_back(std::move(action));
    return found != state.pools.end();
}

bool may_be_in_a_graph(const pageweave_block_info &block) {
    Guard guard(state.lock);
    return std::any_of(state.pools.begin(), state.pools.end(), [&](const auto &each) {
        return each.first.first == block.device && block.serial <= each.second.last_serial;
    });
}

} // namespace pageweave::pools
