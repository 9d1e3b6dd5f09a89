#include "residency/callers.h"

#include <mutex>
#include <unordered_set>

#include "compat/python.h"
#include "compat/storage_access.h"

namespace pageweave::paging {
namespace {

bool is_framework(PyObject *frame) {
    python::Object globals = PYTHON_ATTRIBUTE(frame, f_globals);
    std::string module = python::text_of(PyDict_GetItemString(globals.get(), "__name__"));
    std::string package = module.substr(0, module.find('.'));
    return package == "torch" ||
           (package == "pageweave" && module.rfind("pageweave.selftest", 0) != 0);
}

/* The innermost line that is not PyTorch's. Needs Python's lock. */
std::string name_python_line() {
    PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
    PyErr_Fetch(&type, &value, &traceback);
    python::Object frame = python::share(PyEval_GetFrame());
    while (frame && is_framework(frame.get()))
        frame.reset(PyFrame_GetBack(frame.get()));
    std::string name;
    if (frame) {
        python::Object code(PyFrame_GetCode(frame.get()));
        name = python::text_of(PYTHON_ATTRIBUTE(code.get(), co_filename).get()) + ":" +
               std::to_string(PyFrame_GetLineNumber(frame.get()));
    }
    PyErr_Restore(type, value, traceback);
    return name;
}

} // namespace

const char *name_taker(bool may_wait) {
    static std::mutex lock;
    static auto &names = *new std::unordered_set<std::string>;
    std::string name;
    if (Py_IsInitialized() && PyGILState_GetThisThreadState() && (may_wait || PyGILState_Check())) {
        int state = PyGILState_Ensure();
        name = name_python_line();
        PyGILState_Release(state);
    }
    if (name.empty())
        name = name_foreign_caller();
    std::lock_guard<std::mutex> guard(lock);
    return name.empty() ? nullptr : names.insert(std::move(name)).first->c_str();
}

} // namespace pageweave::paging
