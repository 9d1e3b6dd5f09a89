#include "allocator/history.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "allocator/pools.h"
#include "allocator/stretches.h"

namespace pageweave::history {
namespace {

using caching::RecordContext;
using caching::TraceEntry;
using Context = std::shared_ptr<c10::GatheredContext>;

struct Records {
    std::mutex lock;
    Settings settings;
    std::map<int, std::deque<TraceEntry>> traces;
    std::unordered_map<const void *, Context> contexts; /* of live blocks */
};

/* Never destroyed: tensors are freed until the very end of the process. */
Records &records = *new Records; /* NOLINT(bugprone-unhandled-exception-at-new) */

Context gather(RecordContext level) {
    std::unique_lock<std::mutex> guard(records.lock);
    auto function = records.settings.when >= level ? records.settings.gather : nullptr;
    guard.unlock();
    return function ? function() : nullptr;
}

TraceEntry entry_for(Action action, uintptr_t address, const pageweave_block_info &block,
                     Context context) {
    TraceEntry entry(action, static_cast<c10::DeviceIndex>(block.device), address, block.requested,
                     block.stream SINCE_2_8(, {}), 0, std::move(context));
    auto now = std::chrono::system_clock::now().time_since_epoch();
    entry.time_.t_ = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
    SINCE_2_10(entry.user_metadata_ = pools::native->getUserMetadata());
    return entry;
}

/* Expects the lock held. */
void append(TraceEntry entry) {
    const Settings &settings = records.settings;
    if (std::count(settings.skipped.begin(), settings.skipped.end(), entry.action_))
        return;
    if (settings.when < RecordContext::ALLOC)
        entry.context_ = nullptr;
    auto &trace = records.traces[entry.device_];
    trace.push_back(std::move(entry));
    while (trace.size() > settings.most_entries)
        trace.pop_front();
}

std::vector<pageweave_extent> extents_of(int device) {
    std::vector<pageweave_extent> extents;
    size_t count = 0;
    while ((count = pageweave_list_extents(device, extents.data(), extents.size())) >
           extents.size())
        extents.resize(count);
    extents.resize(count);
    std::sort(extents.begin(), extents.end(),
              [](const auto &left, const auto &right) { return left.address < right.address; });
    return extents;
}

/* A segment is a stretch of adjacent extents of one stream and size class. */
std::vector<caching::SegmentInfo> segments_of(int device) {
    std::vector<caching::SegmentInfo> segments;
    pageweave_extent last{};
    for (const pageweave_extent &extent : extents_of(device)) {
        if (extent.address != last.address + last.size || extent.stream != last.stream ||
            extent.small != last.small) {
            auto &opened = segments.emplace_back();
            opened.device = static_cast<c10::DeviceIndex>(device);
            opened.address = extent.address;
            opened.stream = extent.stream;
            opened.is_large = !extent.small;
            opened.is_expandable = true;
        }
        last = extent;
        auto &segment = segments.back();
        auto &block = segment.blocks.emplace_back();
        block.size = extent.size;
        block.requested_size = extent.requested;
        block.allocated = extent.state == PAGEWEAVE_LIVE;
        block.active = extent.state != PAGEWEAVE_FREE;
        if (block.allocated)
            block.context_when_allocated = context_of(reinterpret_cast<void *>(extent.address));
        segment.total_size += extent.size;
        segment.requested_size += block.allocated ? extent.requested : 0;
        segment.allocated_size += block.allocated ? extent.size : 0;
        segment.active_size += block.active ? extent.size : 0;
    }
    return segments;
}

Stretches held_on(int device) {
    Stretches held;
    for (const pageweave_extent &extent : extents_of(device))
        held.add(extent.address, extent.size);
    return held;
}

/* The viewer wants a segment around every block, and works backwards from the segments of today.
 * A block that lay in a view, or in pages that went back unnoted, gets a segment of its own for as
 * long as it lived. */
void add_trace(std::vector<TraceEntry> &to, int device) {
    size_t theirs = to.size();
    Stretches known = held_on(device);
    std::lock_guard<std::mutex> guard(records.lock);
    const auto &trace = records.traces[device];
    for (auto entry = trace.rbegin(); entry != trace.rend(); ++entry) {
        if (entry->action_ == TraceEntry::SEGMENT_FREE)
            known.add(entry->addr_, entry->size_);
        if (entry->action_ == TraceEntry::FREE_COMPLETED && !known.holds(entry->addr_))
            to.emplace_back(*entry).action_ = TraceEntry::SEGMENT_FREE;
        to.push_back(*entry);
        if (entry->action_ == TraceEntry::ALLOC && !known.holds(entry->addr_))
            to.emplace_back(*entry).action_ = TraceEntry::SEGMENT_ALLOC;
    }
    std::reverse(to.begin() + static_cast<ptrdiff_t>(theirs), to.end());
    if (theirs)
        std::stable_sort(to.begin(), to.end(), [](const auto &left, const auto &right) {
            return left.time_.t_ < right.time_.t_;
        });
}

} // namespace

void configure(bool enable, const Settings &settings, bool clear) {
    std::lock_guard<std::mutex> guard(records.lock);
    records.settings = enable ? settings : Settings{};
    records.settings.most_entries = std::max<size_t>(1, records.settings.most_entries);
    if (!enable || clear)
        records.traces.clear();
    if (!enable)
        records.contexts.clear();
    enabled = enable;
}

void note_allocation(void *pointer, const pageweave_block_info &block) {
    Context context = gather(RecordContext::STATE);
    auto entry = entry_for(TraceEntry::ALLOC, reinterpret_cast<uintptr_t>(pointer), block, context);
    std::lock_guard<std::mutex> guard(records.lock);
    records.contexts[pointer] = std::move(context);
    append(std::move(entry));
}

void note_free(void *pointer, const pageweave_block_info &block) {
    auto entry = entry_for(TraceEntry::FREE_REQUESTED, reinterpret_cast<uintptr_t>(pointer), block,
                           gather(RecordContext::ALL));
    std::lock_guard<std::mutex> guard(records.lock);
    if (auto made = records.contexts.extract(pointer); made && !entry.context_)
        entry.context_ = std::move(made.mapped());
    append(entry);
    entry.action_ = TraceEntry::FREE_COMPLETED;
    append(std::move(entry));
}

void note_failure(c10::DeviceIndex device, size_t size, size_t free, cudaStream_t stream) {
    pageweave_block_info wanted{size, size, device, stream, 0, 0, PAGEWEAVE_TEMPORARIES};
    /* PyTorch keeps the free memory in place of an address. */
    auto entry = entry_for(TraceEntry::OOM, free, wanted, gather(RecordContext::STATE));
    std::lock_guard<std::mutex> guard(records.lock);
    append(std::move(entry));
}

SINCE_2_14(void note_annotation(const void *pointer, const pageweave_block_info &block,
                                const std::string &text) {
    auto entry = entry_for(TraceEntry::ANNOTATE, reinterpret_cast<uintptr_t>(pointer), block,
                           gather(RecordContext::ALLOC));
    entry.user_metadata_ = text;
    std::lock_guard<std::mutex> guard(records.lock);
    append(std::move(entry));
})

void note_releases_of(void (*action)()) {
    std::vector<Stretches> before(enabled ? c10::cuda::device_count() : 0);
    for (size_t device = 0; device < before.size(); device++)
        before[device] = held_on(static_cast<int>(device));
    action();
    Context context = before.empty() ? nullptr : gather(RecordContext::ALL);
    for (int device = 0; device < static_cast<int>(before.size()); device++) {
        before[device].for_each_not_in(held_on(device), [&](uintptr_t start, size_t size) {
            auto entry = entry_for(TraceEntry::SEGMENT_FREE, start,
                                   {size, size, device, nullptr, 0, 0, PAGEWEAVE_CACHE}, context);
            std::lock_guard<std::mutex> guard(records.lock);
            append(std::move(entry));
        });
    }
}

Context context_of(const void *pointer) {
    std::lock_guard<std::mutex> guard(records.lock);
    auto found = records.contexts.find(pointer);
    return found == records.contexts.end() ? nullptr : found->second;
}

void add_to(caching::SnapshotInfo &snapshot, bool with_traces) {
    for (int device = 0; device < c10::cuda::device_count(); device++) {
        auto segments = segments_of(device);
        if (with_traces && static_cast<size_t>(device) < snapshot.device_traces.size())
            add_trace(snapshot.device_traces[device], device);
        std::move(segments.begin(), segments.end(), std::back_inserter(snapshot.segments));
    }
}

} // namespace pageweave::history
