/* Memory history and snapshots of our own blocks, in PyTorch's terms. */
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "compat/versions.h"
#include "pageweave.h"

namespace pageweave::history {

using Action = caching::TraceEntry::Action;

inline std::atomic<bool> enabled{false};

struct Settings {
    caching::CreateContextFn gather = nullptr;
    size_t most_entries = 1;
    caching::RecordContext when = caching::RecordContext::NEVER;
    std::vector<Action> skipped;
};

void configure(bool enable, const Settings &settings, bool clear);

/* These gather a stack, which takes Python's lock: hold none. */
void note_allocation(void *pointer, const pageweave_block_info &block);
void note_free(void *pointer, const pageweave_block_info &block);
void note_failure(c10::DeviceIndex device, size_t size, size_t free, cudaStream_t stream);
void note_annotation(const void *pointer, const pageweave_block_info &block,
                     const std::string &text);

/* Runs `action`, and notes the memory that it has given back to the driver. */
void note_releases_of(void (*action)());

std::shared_ptr<c10::GatheredContext> context_of(const void *pointer);

/* Adds ours to a snapshot of PyTorch's own allocator. */
void add_to(caching::SnapshotInfo &snapshot, bool with_traces);

} // namespace pageweave::history
