/* Python's `data_ptr` methods, and the name of whoever takes an address. */
#pragma once

#include "compat/python.h"

namespace pageweave::paging {

/* Replaces the C functions behind those methods of PyTorch's two base classes, so that no way of
 * calling them goes unseen. `classify` is given a frame, and returns the flags of takers.py. */
bool watch_python_methods(PyObject *tensor_type, PyObject *storage_type, PyObject *classify);

/* A file and a line, or else a library. The text is never freed. Python's lock is waited for only
 * if `may_wait`, because foreign code may hold a lock for which that one's owner is waiting. */
const char *name_taker(bool may_wait);

} // namespace pageweave::paging
