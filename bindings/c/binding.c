#include "bindings/c/binding.h"

#include "allocator/base/counter.h"

pageweave_binding pw_binding;

void pageweave_set_binding(const pageweave_binding *given, size_t size) {
    pw_copy_stats(&pw_binding, sizeof pw_binding, given, size);
}
