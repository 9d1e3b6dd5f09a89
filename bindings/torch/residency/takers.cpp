#include "residency/takers.h"

#include <ATen/PythonTorchFunctionTLS.h>

#include <cstring>
#include <map>

#include "compat/patches.h"
#include "residency/holds.h"

namespace pageweave::paging {
namespace {

enum : long {
    TESTS = 1,
    COMPARES = 2,
    KEEPS_AS_KEY = 4,
    PASSES_ON = 8,
    LAUNCHES = 16,
    FAILED = -1
};

constexpr size_t MOST_KNOWN_CALLERS = 1 << 14;
PyObject *classify_frame;

/* Under Python's lock. Their code objects are kept alive, so that no other gets one's address. */
auto &known_callers = *new std::map<std::pair<PyObject *, long>, long>; /* NOLINT(bugprone-unha*) */

/* A line that compares addresses just before they escape would cost a copy each time. So it counts
 * how often that has happened, and then lets them escape itself. Lines may share a count. */
constexpr unsigned MOST_WASTED_PROMISES = 4;
std::array<std::atomic<unsigned>, 4093> wasted_promises;

long flags_of(PyObject *frame, std::atomic<unsigned> *&wasted) {
    python::Object code(PyFrame_GetCode(frame)), instruction = PYTHON_ATTRIBUTE(frame, f_lasti);
    if (!instruction)
        return FAILED;
    std::pair key(code.get(), PyLong_AsLong(instruction.get()));
    wasted = &wasted_promises[(reinterpret_cast<uintptr_t>(key.first) + key.second) %
                              wasted_promises.size()];
    if (auto found = known_callers.find(key); found != known_callers.end())
        return found->second;
    python::Object flags(PyObject_CallFunctionObjArgs(classify_frame, frame, nullptr));
    if (!flags)
        return FAILED;
    /* A program may make new code without end. */
    if (known_callers.size() >= MOST_KNOWN_CALLERS)
        for (const auto &[forgotten, _] : std::exchange(known_callers, {}))
            Py_DecRef(forgotten.first);
    Py_IncRef(code.get());
    return known_callers[key] = PyLong_AsLong(flags.get());
}

long flags_of_caller(std::atomic<unsigned> *&wasted) {
    for (python::Object frame = python::share(PyEval_GetFrame()); frame;
         frame.reset(PyFrame_GetBack(frame.get()))) {
        long flags = flags_of(frame.get(), wasted);
        if (flags == FAILED || !(flags & PASSES_ON))
            return flags;
    }
    return 0;
}

/* The TensorImpl or the StorageImpl. A subclass is not asked. */
void *implementation_of(PyObject *self) {
    auto before = at::impl::PythonTorchFunctionTLS::get_disabled_state();
    at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
    python::Object address = PYTHON_ATTRIBUTE(self, _cdata);
    at::impl::PythonTorchFunctionTLS::set_disabled_state(before);
    return address ? PyLong_AsVoidPtr(address.get()) : nullptr;
}

/* NULL if the caller has to take the pointer after all. */
void *address_to_compare(c10::StorageImpl *storage, Taker taker, Identity wanted,
                         std::atomic<unsigned> *wasted) {
    Paged *paged = storage ? Paged::of(*storage) : nullptr;
    return paged && !Holds::of_this_thread().lends_to(*paged, taker)
               ? paged->identity(wanted, wasted)
               : nullptr;
}

void *address_to_compare(c10::TensorImpl *tensor, Taker taker, Identity wanted,
                         std::atomic<unsigned> *wasted) {
    c10::StorageImpl *storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    auto *start = static_cast<char *>(address_to_compare(storage, taker, wanted, wasted));
    return start && !tensor->is_empty() ? start + tensor->storage_offset() * tensor->itemsize()
                                        : nullptr;
}

template <typename Implementation, bool is_const> struct PythonMethod {
    static inline PyCFunction original;

    static PyObject *watched(PyObject *self, PyObject *nothing) {
        std::atomic<unsigned> *wasted = nullptr;
        long flags = flags_of_caller(wasted);
        if (flags == FAILED)
            return nullptr;
        Taker taker = flags & LAUNCHES ? Taker::LAUNCHER : Taker::PYTHON;
        if (flags & (TESTS | KEEPS_AS_KEY) ||
            (flags & COMPARES && *wasted < MOST_WASTED_PROMISES)) {
            auto *found = static_cast<Implementation *>(implementation_of(self));
            if (!found)
                return nullptr;
            Identity wanted = flags & TESTS      ? Identity::ANY
                              : flags & COMPARES ? Identity::LIFELONG
                                                 : Identity::KEY;
            if (void *address = address_to_compare(found, taker, wanted, wasted))
                return PyLong_FromVoidPtr(address);
        }
        Holds::PythonCall call(taker);
        return original(self, nothing);
    }

    /* The C function is replaced, so that no way of calling the method goes unseen. */
    static std::vector<Write> stage(const char *name, PyObject *type) {
        auto *method = static_cast<PyMethodDef *>(PyType_GetSlot(type, Py_tp_methods));
        while (method && method->ml_name && std::strcmp(method->ml_name, name) != 0)
            method++;
        TORCH_CHECK(method && method->ml_name && method->ml_flags == METH_NOARGS,
                    "it is no longer a C function without arguments");
        if (!original)
            original = method->ml_meth;
        return {{reinterpret_cast<void **>(&method->ml_meth), reinterpret_cast<void *>(watched)}};
    }
};

const Patch method_patches[] = {
    {"TensorBase.data_ptr", PythonMethod<c10::TensorImpl, false>::stage},
    {"TensorBase.const_data_ptr", PythonMethod<c10::TensorImpl, true>::stage},
    {"StorageBase.data_ptr", PythonMethod<c10::StorageImpl, false>::stage},
    {"StorageBase.const_data_ptr", PythonMethod<c10::StorageImpl, true>::stage}};

} // namespace

void classify_takers_with(PyObject *classify) {
    classify_frame = python::share(classify).release();
}

} // namespace pageweave::paging
