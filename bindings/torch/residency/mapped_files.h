/* Keeps a checkpoint that is mapped into memory from adding to the process's RAM as it is loaded.
 * Once a tensor has been copied out of such a file, its pages are unmapped. They stay in the
 * kernel's cache, and a later read maps them again, so the tensor is as it was. */
#pragma once

#include <ATen/record_function.h>

#include <atomic>

namespace pageweave::paging {

/* How many threads are between the two calls below. */
inline std::atomic<unsigned> copies_from_files;

/* Call it as `copy_` begins, with its source. */
void note_copy_from(const at::RecordFunction &call, const c10::IValue &source);
/* Call it as any operator ends, unless `copies_from_files` is 0. */
void unmap_what_was_copied(const at::RecordFunction &call);

} // namespace pageweave::paging
