/* Addresses with nothing behind them, on the host or on any GPU. Each is its holder's alone. */
#pragma once

#include <c10/util/llvmMathExtras.h>
#include <sys/mman.h>

#include <array>
#include <mutex>
#include <vector>

namespace pageweave::paging {

class Placeholders {
  public:
    /* NULL if the process has no addresses left. */
    void *take(size_t size) {
        unsigned order = c10::llvm::Log2_64_Ceil(size);
        std::lock_guard<std::mutex> guard(lock_);
        std::vector<void *> &spare = spare_.at(order);
        if (spare.empty()) {
            void *made = mmap(nullptr, size_t{1} << order, PROT_NONE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
            return made == MAP_FAILED ? nullptr : made;
        }
        void *address = spare.back();
        spare.pop_back();
        return address;
    }

    void give(void *address, size_t size) {
        std::lock_guard<std::mutex> guard(lock_);
        spare_.at(c10::llvm::Log2_64_Ceil(size)).push_back(address);
    }

  private:
    std::mutex lock_;
    std::array<std::vector<void *>, 64> spare_;
};

} // namespace pageweave::paging
