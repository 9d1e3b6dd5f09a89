#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>

namespace pageweave {

/* Stretches of addresses that neither touch nor overlap: the end of each, by its start. */
class Stretches {
  public:
    void add(uintptr_t start, size_t size) {
        uintptr_t end = start + size;
        auto next = ends_.upper_bound(end);
        while (next != ends_.begin() && std::prev(next)->second >= start) {
            start = std::min(start, std::prev(next)->first);
            end = std::max(end, std::prev(next)->second);
            ends_.erase(std::prev(next));
        }
        ends_[start] = end;
    }

    bool holds(uintptr_t address) const {
        auto next = ends_.upper_bound(address);
        return next != ends_.begin() && address < std::prev(next)->second;
    }

    /* Calls `visit` with the start and size of each part of ours that `other` lacks. */
    template <typename Visit> void for_each_not_in(const Stretches &other, Visit visit) const {
        for (auto [first, end] : ends_) {
            uintptr_t start = first;
            auto next = other.ends_.upper_bound(start);
            if (next != other.ends_.begin())
                start = std::max(start, std::prev(next)->second);
            for (; next != other.ends_.end() && next->first < end; start = next++->second)
                visit(start, next->first - start);
            if (start < end)
                visit(start, end - start);
        }
    }

  private:
    std::map<uintptr_t, uintptr_t> ends_;
};

} // namespace pageweave
