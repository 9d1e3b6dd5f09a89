/* Changes to PyTorch's tables of functions. Each has a row in the table of patches, which is in
 * Python and gives its symbol. All the patches of a feature are staged, which changes nothing, and
 * are then committed together. Python lets only one thread do that at a time. */
#pragma once

#include <c10/util/python_stub.h>

#include <vector>

namespace pageweave {

/* A value to store in memory that the loader may have made read-only. */
struct Write {
    void **slot, *value;
};

/* Defining one makes the row of that name known. `stage` throws if the target is not as expected.
 * `holder` is the Python type that has the target, or NULL. */
struct Patch {
    using Stage = std::vector<Write> (*)(const char *symbol, PyObject *holder);
    Patch(const char *name, Stage stage) noexcept;

    const char *name;
    Stage stage;
    const Patch *defined_before;
};

/* Throws if no library defines it. */
void *find_symbol(const char *symbol);

/* The writes that point every import of `symbol` at `replacement`, in the loaded libraries whose
 * file names contain `library`. The second throws if there is none. */
std::vector<Write> any_imports(const char *library, const char *symbol, void *replacement);
std::vector<Write> imports(const char *library, const char *symbol, void *replacement);

/* Makes all of the writes or none. Afterwards they hold the former values, so that a second call
 * undoes the first. */
bool exchange_all(std::vector<Write> &writes);

/* Makes the staged writes. If they fail, or `works` then says no, it undoes them and throws. */
void commit_patches(bool (*works)() = nullptr);

} // namespace pageweave
