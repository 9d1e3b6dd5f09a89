/* What a thread holds. Frames nest as its operators and launches do. A kernel may keep raw
 * pointers, so what any frame uses is held until the outermost one ends. */
#pragma once

#include <vector>

#include "paging/paged.h"

namespace pageweave::paging {

/* What it means if a pointer is taken inside a frame. */
enum class Trust : uint8_t {
    SCHEMA, /* nothing more than the frame has declared: PyTorch's own kernels take many */
    LAUNCH, /* a kernel on the current stream may write there, before the frame ends */
    NONE,   /* it escapes, as outside any frame */
};

/* Each implies the ones before it. */
enum class Use : uint8_t {
    READ,
    READ_RAW, /* whoever takes its pointer only reads */
    WRITE,
};

class Holds {
  public:
    static Holds &of_this_thread();

    /* `key` pairs the two. `site` names the operator, and is 0 for one that touches no data. */
    void enter(const void *key, Trust trust, uint64_t site);
    bool is_innermost(const void *key) const {
        return !frames_.empty() && frames_.back().key == key;
    }
    void leave() noexcept;

    /* For a frame that touches no data: holds nothing, but notes a storage of unknown history. */
    void glance(c10::StorageImpl *storage);
    void use(c10::StorageImpl *storage, Use use);

    /* What a frame returns, it has made or has been given. */
    void created(c10::StorageImpl *storage);

    /* Fetches what has been used since the last call. */
    void make_ready();

    void expose(c10::StorageImpl *storage, unsigned flags);
    void pointer_taken(Paged &paged);

  private:
    struct Frame {
        const void *key;
        Trust trust;
    };

    struct Hold {
        c10::intrusive_ptr<Paged> paged;
        c10::cuda::CUDAStream stream;
        uint64_t site;
        Use use;
        bool has_buffer, pending;
        int announcements;
    };

    Hold *find(Paged &paged);
    void hold(Paged &paged, Use use);
    void expose(Paged &paged, unsigned flags);
    static void cover(Hold &hold) noexcept;
    void begin_on(c10::DeviceIndex device);
    void renew_watches();

    std::vector<Frame> frames_;
    std::vector<Hold> holds_;
    std::vector<c10::intrusive_ptr<Paged>> unwatched_;
    bool pending_ = false;

    /* Of the outermost frame. Its site includes the two operators before it. */
    uint64_t site_ = 0, tensors_ = 0;
    std::array<uint64_t, 2> recent_{};
    uint64_t devices_begun_ = 0, devices_to_plan_ = 0;
};

} // namespace pageweave::paging
