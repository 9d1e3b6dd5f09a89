/* Stands in for Python's headers, which users need not have. All of this is in the stable ABI of
 * Python 3.10, or has not changed since, so one build serves every interpreter. */
#pragma once

#include <c10/util/python_stub.h>

#include <memory>
#include <string>

extern "C" {

using PyCFunction = PyObject *(*)(PyObject *, PyObject *);

struct PyMethodDef {
    const char *ml_name;
    PyCFunction ml_meth;
    int ml_flags;
    const char *ml_doc;
};

enum { METH_NOARGS = 4, Py_tp_methods = 64 };

extern PyObject *PyExc_Exception;

int Py_IsInitialized();
int Py_AddPendingCall(int (*)(void *), void *);
void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *);
int PyGILState_Check();
int PyGILState_Ensure();
void PyGILState_Release(int);
void *PyGILState_GetThisThreadState();
void *PyEval_SaveThread();
void PyEval_RestoreThread(void *);
PyObject *PyErr_Occurred();
void PyErr_Fetch(PyObject **, PyObject **, PyObject **);
void PyErr_Restore(PyObject *, PyObject *, PyObject *);
void PyErr_NormalizeException(PyObject **, PyObject **, PyObject **);
void PyErr_SetObject(PyObject *, PyObject *);
void PyErr_WriteUnraisable(PyObject *);
int PyErr_ExceptionMatches(PyObject *);
int PyErr_CheckSignals();
PyObject *PyEval_GetFrame();
PyObject *PyFrame_GetBack(PyObject *);
PyObject *PyFrame_GetCode(PyObject *);
int PyFrame_GetLineNumber(PyObject *);
PyObject *PyObject_GetAttr(PyObject *, PyObject *);
PyObject *PyObject_CallNoArgs(PyObject *);
PyObject *PyObject_CallFunction(PyObject *, const char *, ...);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyDict_GetItemString(PyObject *, const char *);
PyObject *PyUnicode_InternFromString(const char *);
PyObject *PyUnicode_EncodeFSDefault(PyObject *);
char *PyBytes_AsString(PyObject *);
long PyLong_AsLong(PyObject *);
void *PyLong_AsVoidPtr(PyObject *);
PyObject *PyLong_FromVoidPtr(void *);
void *PyType_GetSlot(PyObject *, int);
}

namespace pageweave::python {

struct Release {
    void operator()(PyObject *object) const { Py_DecRef(object); }
};

/* An owned reference. Like all objects it needs Python's lock. */
using Object = std::unique_ptr<PyObject, Release>;

inline Object share(PyObject *borrowed) {
    Py_IncRef(borrowed);
    return Object(borrowed);
}

template <typename Name> Object attribute(PyObject *object, Name name) {
    static PyObject *interned = PyUnicode_InternFromString(name());
    return Object(PyObject_GetAttr(object, interned));
}

/* Each use has a type of its own, and so interns its name once. */
#define PYTHON_ATTRIBUTE(object, name) python::attribute(object, [] { return #name; })

/* Empty, perhaps with an error set, for what is not a string. */
inline std::string text_of(PyObject *string) {
    Object bytes(string ? PyUnicode_EncodeFSDefault(string) : nullptr);
    return bytes ? PyBytes_AsString(bytes.get()) : "";
}

/* Lets other threads have Python's lock, if this one has it. */
class WithoutLock {
  public:
    WithoutLock() = default;
    WithoutLock(const WithoutLock &) = delete;
    WithoutLock &operator=(const WithoutLock &) = delete;
    ~WithoutLock() {
        if (state_)
            PyEval_RestoreThread(state_);
    }

  private:
    void *state_ = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
};

} // namespace pageweave::python
