/* Where PyTorch comes upon paged storages without running an operator. */
#include <dlfcn.h>

#include <atomic>

#include "adapter.h"
#include "allocator/blocks.h"
#include "allocator/pools.h"
#include "compat/versions.h"

namespace pageweave {
namespace {

std::atomic<const PagingHooks *> installed_hooks{nullptr};

bool after_graphs_of(cudaStream_t stream, void (*action)(void *), void *argument) {
    std::optional<PoolId> pool = pools::capture_of(stream);
    return pool && pools::after_graphs(*pool, [action, argument] {
               if (!pools::after_capture(action, argument))
                   action(argument);
           });
}

} // namespace

ADAPTER_EXPORT const AllocatorServices *pageweave_adapter_services() {
    static const AllocatorServices services{
        allocate_from_heap,
        adopt_block,
        [] { return pools::capture().has_value(); },
        after_graphs_of,
        explain_shortage,
        [](const PagingHooks *hooks) { installed_hooks = hooks; },
        pageweave_adapter_label_one};
    return &services;
}

const PagingHooks *paging_hooks() { return installed_hooks; }

} // namespace pageweave

#if !HAS_MATERIALIZER_API
/* This library precedes PyTorch's in the global scope, so extensions that are loaded later bind to
 * this definition. compat/pointer_watch.h says why it matters. */
void c10::impl::cow::materialize_cow_storage(StorageImpl &storage) {
    static const auto original =
        reinterpret_cast<void (*)(StorageImpl &)>(dlsym(RTLD_NEXT, MATERIALIZE_SYMBOL));
    const pageweave::PagingHooks *hooks = pageweave::paging_hooks();
    if (!hooks || !hooks->pointer_taken(storage))
        original(storage);
}
#endif
