/* Python's `data_ptr` methods, which are patched to see who takes an address. */
#pragma once

#include "compat/python.h"

namespace pageweave::paging {

/* `classify` is given a frame, and returns the flags of takers.py. */
void classify_takers_with(PyObject *classify);

} // namespace pageweave::paging
