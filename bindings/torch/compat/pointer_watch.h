/* Having a storage report that its mutable pointer is taken, and that it dies.
 *
 * Newer versions have a hook for the first, which clears itself after each call. In older ones the
 * storage poses as copy-on-write, and allocator/paging.cpp catches the call that would copy it. */
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COWDeleter.h>
#include <dlfcn.h>

#include "compat/patches.h"
#include "compat/versions.h"

namespace pageweave {

/* Does nothing if another thread has just given the storage other memory. */
inline void repoint(c10::DataPtr &data, void *from, void *to) {
    __atomic_compare_exchange_n(reinterpret_cast<void **>(&data), &from, to, false,
                                __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

#if !HAS_MATERIALIZER_API
using CowContext = c10::impl::cow::COWDeleterContext;
using CowData = std::unique_ptr<void, c10::DeleterFnPtr>;

/* An explicit instantiation may name a private member. */
const CowData &data_of(const CowContext &context);
template <CowData CowContext::*member> struct CowAccess {
    friend const CowData &data_of(const CowContext &context) { return context.*member; }
};
template struct CowAccess<&CowContext::data_>;
#endif

/* Returns false for a storage that is not watched. */
inline bool (*on_pointer_taken)(c10::StorageImpl &);

#if !HAS_MATERIALIZER_API
inline const Patch materialize_patch(
    "c10::impl::cow::materialize_cow_storage", [](const char *symbol, PyObject *) {
        Dl_info ours{}, found{};
        void *function = find_symbol(symbol);
        TORCH_CHECK(dladdr(function, &found) &&
                        dladdr(find_symbol("pageweave_adapter_services"), &ours) &&
                        found.dli_fbase == ours.dli_fbase,
                    "another library's definition comes before ours");
        return imports("", symbol, function);
    });
#endif

inline bool can_repoint() {
    c10::DataPtr trial(nullptr, c10::Device(c10::kCPU));
    repoint(trial, nullptr, &trial);
    return trial.get() == &trial;
}

template <void (*on_death)(void *watcher)> struct PointerWatch {
    static constexpr bool CLEARS_ITSELF = HAS_MATERIALIZER_API;

    /* The watcher takes over the memory. Returns the context that the pointer has from now on. */
    static void *begin(c10::StorageImpl &storage, void *watcher) {
        c10::DataPtr &data = pointer_of(storage);
#if HAS_MATERIALIZER_API
        c10::DataPtr watched(data.get(), watcher, on_death, data.device());
#else
        c10::DataPtr watched(data.get(), new CowContext({watcher, on_death}),
                             c10::impl::cow::cow_deleter, data.device());
#endif
        data.release_context();
        storage.set_data_ptr_noswap(std::move(watched));
        renew(storage);
        return data.get_context();
    }

    static void renew([[maybe_unused]] c10::StorageImpl &storage) {
#if HAS_MATERIALIZER_API
        if (!storage.has_materializer())
            storage.set_materializer([](c10::StorageImpl *taken) { on_pointer_taken(*taken); });
#endif
    }

    /* NULL if there is none. */
    static void *watcher_of(const c10::DataPtr &data) {
#if HAS_MATERIALIZER_API
        return data.get_deleter() == on_death ? data.get_context() : nullptr;
#else
        const auto *context = data.cast_context<CowContext>(c10::impl::cow::cow_deleter);
        return context && data_of(*context).get_deleter() == on_death ? data_of(*context).get()
                                                                      : nullptr;
#endif
    }
};

} // namespace pageweave
