#pragma once

#include <cstddef>

namespace pageweave {

/* Points every import of `symbol` by a loaded library whose file name contains `library` at
 * `replacement`. Returns how many were changed. */
size_t redirect_imports(const char *library, const char *symbol, void *replacement);

/* Stores into memory that the loader may have made read-only. */
bool overwrite_pointer(void **slot, void *value);

} // namespace pageweave
