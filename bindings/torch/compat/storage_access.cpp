#include "compat/storage_access.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/Type.h>
#include <c10/util/python_stub.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <atomic>
#include <cstring>
#include <string_view>

#include "compat/patches.h"

namespace torch {
__attribute__((visibility("default"))) c10::Storage createStorage(PyObject *object);
} // namespace torch

namespace pageweave {
namespace {

constexpr const char *CREATE_STORAGE = "_ZN5torch13createStorageEP7_object";

/* Each is an address, shifted to make room for its kind. A collision only costs another look. */
constexpr size_t KNOWN_SITES = 1 << 12, SITE_PROBES = 8;
std::array<std::atomic<uintptr_t>, KNOWN_SITES> known_sites;

std::string_view file_name_of(const Dl_info &found) {
    std::string_view path = found.dli_fname ? found.dli_fname : "";
    return path.substr(path.rfind('/') + 1);
}

/* The functions of PyTorch's own that give a tensor's pointer to their caller. */
bool is_accessor(std::string_view symbol) {
    for (std::string_view part :
         {"data_ptr", "data_impl", "TensorImpl4data", "TensorIterator", "DLPack"})
        if (symbol.find(part) != symbol.npos)
            return true;
    return false;
}

CallSite look_up_call_site(const void *address) {
    Dl_info found{}, own{};
    dladdr(address, &found);
    dladdr(&known_sites, &own);
    auto is_in = [&](std::string_view library) {
        return file_name_of(found).rfind(library, 0) == 0;
    };
    if (is_in("libtorch_cuda"))
        return CallSite::PYTORCH;
    if (found.dli_fbase != own.dli_fbase && !is_in("libtorch_cpu.") && !is_in("libtorch_python.") &&
        !is_in("libc10."))
        return CallSite::FOREIGN;
    return found.dli_sname && is_accessor(found.dli_sname) ? CallSite::PYTORCH
                                                           : CallSite::BOOKKEEPING;
}

void ignore_access(c10::StorageImpl & /*storage*/, const c10::TensorImpl * /*tensor*/,
                   const void * /*return_address*/) {}

void (*storage_observer)(c10::StorageImpl &, const c10::TensorImpl *, const void *) = ignore_access;

template <typename Result> struct StorageAccessor {
    static inline Result (*original)(const c10::TensorImpl *);

    [[gnu::noinline]] static Result observed(const c10::TensorImpl *tensor) {
        if (c10::StorageImpl *storage = tensor->unsafe_storage().unsafeGetStorageImpl())
            storage_observer(*storage, tensor, __builtin_return_address(0));
        return original(tensor);
    }

    /* In the Itanium ABI a pointer to a virtual function starts with its offset in the table, which
     * on x86 is marked by adding one. The table's symbol lies two entries before its functions. */
    static Write replacement(void **table, Result (c10::TensorImpl::*member)() const) {
        uintptr_t offset = 0;
        std::memcpy(&offset, &member, sizeof offset);
        void **slot = table + 2 + offset / sizeof *table;
        if (!original)
            original = reinterpret_cast<decltype(original)>(*slot);
        return {slot, reinterpret_cast<void *>(observed)};
    }
};

std::vector<Write> stage_accessors(const char *symbol, PyObject * /*holder*/) {
    auto *table = static_cast<void **>(find_symbol(symbol));
    return {StorageAccessor<bool>::replacement(table, &c10::TensorImpl::has_storage),
            StorageAccessor<const c10::Storage &>::replacement(table, &c10::TensorImpl::storage)};
}

void *find_in_python_library(const char *symbol) {
    return dlsym(dlopen("libtorch_python.so", RTLD_NOW | RTLD_NOLOAD), symbol);
}

const Patch storage_access_patches[] = {
    {"c10::TensorImpl::storage", stage_accessors},
    {"at::QTensorImpl::storage", stage_accessors},
    {"at::native::NestedTensorImpl::storage", stage_accessors},
    /* Extensions that are loaded later find the definition below by themselves. */
    {"torch::createStorage", [](const char *symbol, PyObject *) {
         TORCH_CHECK(find_in_python_library(symbol), "libtorch_python does not define it");
         return any_imports("", symbol, find_symbol(symbol));
     }}};

thread_local bool has_seen_accessor;

template <typename Action> bool is_seen_as_accessor(Action action) {
    has_seen_accessor = false;
    action();
    return has_seen_accessor;
}

} // namespace

CallSite kind_of_call_site(const void *return_address) {
    auto address = reinterpret_cast<uintptr_t>(return_address);
    size_t place = address * 0x9E3779B97F4A7C15U >> 40;
    for (size_t probe = 0; probe < SITE_PROBES; probe++, place++) {
        uintptr_t known = known_sites[place % KNOWN_SITES].load(std::memory_order_relaxed);
        if (known >> 2 == address)
            return static_cast<CallSite>(known & 3);
        if (!known || probe + 1 == SITE_PROBES)
            break;
    }
    CallSite kind = look_up_call_site(return_address);
    known_sites[place % KNOWN_SITES] = address << 2 | static_cast<uintptr_t>(kind);
    return kind;
}

std::string name_foreign_caller() {
    std::array<void *, 24> stack{};
    int depth = backtrace(stack.data(), stack.size());
    for (int i = 0; i < depth; i++) {
        Dl_info found{};
        if (kind_of_call_site(stack[i]) == CallSite::FOREIGN && dladdr(stack[i], &found))
            return std::string(found.dli_fname) +
                   (found.dli_sname ? ", in " + c10::demangle(found.dli_sname) : "");
    }
    return "";
}

bool sees_accessors() {
    at::Tensor tensor = at::empty({1}, at::TensorOptions(at::kFloat));
    storage_observer = [](c10::StorageImpl &, const c10::TensorImpl *, const void *site) {
        has_seen_accessor |= kind_of_call_site(site) == CallSite::PYTORCH;
    };
    auto restore = c10::make_scope_exit([] { storage_observer = ignore_access; });
    return is_seen_as_accessor([&] { (void)tensor.const_data_ptr<float>(); }) &&
           is_seen_as_accessor([&] { at::TensorIteratorConfig().add_const_input(tensor).build(); });
}

void observe_storage_access(void (*observer)(c10::StorageImpl &, const c10::TensorImpl *,
                                             const void *)) {
    storage_observer = observer;
}

} // namespace pageweave

/* An extension calls this to unwrap a storage that Python has passed to it. */
c10::Storage torch::createStorage(PyObject *object) {
    static const auto original = reinterpret_cast<decltype(&createStorage)>(
        pageweave::find_in_python_library(pageweave::CREATE_STORAGE));
    c10::Storage storage = original(object);
    if (storage)
        pageweave::storage_observer(*storage.unsafeGetStorageImpl(), nullptr,
                                    __builtin_return_address(0));
    return storage;
}
