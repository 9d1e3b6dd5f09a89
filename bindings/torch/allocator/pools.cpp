#include "allocator/pools.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "translate.h"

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
    std::vector<std::function<void()>> at_end;
};

/* PyTorch's allocator on one GPU, as the library last heard of it and as we last limited it. */
struct Share {
    size_t held = 0;
    double fraction = configured_memory_fraction();
};

struct State {
    std::map<c10::DeviceIndex, Share> shares;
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

/* Only for the current GPU, which PyTorch's call would otherwise change. */
void limit_to(c10::DeviceIndex device, double fraction) {
    Guard guard(state.lock);
    double before = std::exchange(state.shares[device].fraction, fraction);
    guard.unlock();
    if (fraction != before)
        native->setMemoryFraction(fraction, device);
}

double allowance(c10::DeviceIndex device) {
    Guard guard(state.lock);
    double fraction = 1;
    check(pageweave_divide_limit(device, state.shares[device].held, &fraction));
    return fraction;
}

void *allocate_within(double fraction, size_t size, c10::DeviceIndex device, cudaStream_t stream) {
    native_used = true;
    limit_to(device, fraction);
    /* A failure may have emptied its cache. */
    auto counted = c10::make_scope_exit([device] { recount(device); });
    return native->raw_alloc_with_stream(size, stream);
}

} // namespace

void *allocate(size_t size, c10::DeviceIndex device, cudaStream_t stream) {
    RelaxedCapture relaxed;
    return allocate_within(allowance(device), size, device, stream);
}

void *borrow(size_t size, c10::DeviceIndex device, cudaStream_t stream) {
    try {
        return any_lends ? allocate_within(0, size, device, stream) : nullptr;
    } catch (const c10::OutOfMemoryError &) {
        return nullptr;
    }
}

bool recount(c10::DeviceIndex device) {
    auto held = static_cast<size_t>(native->getDeviceStats(device).reserved_bytes[0].current);
    Guard guard(state.lock);
    size_t before = std::exchange(state.shares[device].held, held);
    double fraction = 1;
    if (held != before)
        pageweave_divide_limit(device, held, &fraction);
    return held < before;
}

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

std::optional<PoolId> capture_of(cudaStream_t stream) {
    Guard guard(state.lock);
    auto found =
        std::find_if(state.openings.rbegin(), state.openings.rend(),
                     [&](const auto &each) { return is_captured(each) && each.filter(stream); });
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

} // namespace pageweave::pools
