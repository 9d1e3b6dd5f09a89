#include "paging/holds.h"

#include <c10/core/GradMode.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/graph_task.h>

#include "compat/versions.h"
#include "translate.h"

namespace pageweave::paging {
namespace {

/* Operators can still run once a thread's destructors have. */
thread_local Holds *own_holds;
thread_local struct HoldsReaper {
    bool needed = false;
    ~HoldsReaper() { delete std::exchange(own_holds, nullptr); }
} holds_reaper;

bool is_on_card(const c10::StorageImpl *storage) {
    return storage && storage->allocator() == caching::get() &&
           !storage->sym_nbytes().is_heap_allocated();
}

/* A storage that no operator was seen to make may have had its pointer taken already. */
Paged *paged_for(c10::StorageImpl &storage) {
    if (storage.nbytes() < SMALLEST_PAGED)
        return nullptr;
    Paged *paged = Paged::of(storage);
    return paged ? paged : Paged::adopt(storage, true);
}

} // namespace

Holds &Holds::of_this_thread() {
    if (!own_holds) {
        own_holds = new Holds;
        holds_reaper.needed = true;
    }
    return *own_holds;
}

void Holds::renew_watches() {
    for (const auto &paged : unwatched_)
        paged->renew_watch();
    unwatched_.clear();
}

void Holds::enter(const void *key, Trust trust, uint64_t site) {
    if (frames_.empty())
        site_ = tensors_ = devices_begun_ = 0;
    if (!site_)
        site_ = site;
    frames_.push_back({key, trust});
    renew_watches();
}

/* An external stream may be destroyed, so the library cannot ask it later what it has been given.
 */
void Holds::cover(Hold &hold) noexcept {
    if (!hold.announcements || !hold.stream.stream() || flags_for(hold.stream) ||
        is_capturing(hold.stream) || !hold.paged->buffer())
        return;
    if (reason_for_failure([&] { hold.paged->announce(~hold.site, hold.stream, 0); }))
        cudaStreamSynchronize(hold.stream);
    else
        hold.announcements++;
}

void Holds::leave() noexcept {
    frames_.pop_back();
    renew_watches();
    if (!frames_.empty())
        return;
    for (Hold &each : holds_) {
        begin_on(each.paged->device());
        cover(each);
        each.paged->release(each.announcements, each.site, each.stream);
    }
    holds_.clear();
    pending_ = false;
    devices_to_plan_ = 0;
}

/* Any tensor on the card counts, so that the clock does not depend on sizes. */
void Holds::begin_on(c10::DeviceIndex device) {
    uint64_t bit = uint64_t{1} << device;
    pageweave_manager *manager = devices_begun_ & bit ? nullptr : awake_manager(device);
    if (!manager)
        return;
    if (!devices_begun_) {
        bool in_backward = torch::autograd::get_current_graph_task_id() != -1;
        uint64_t own = site_ + 2 * uint64_t{in_backward} + c10::GradMode::is_enabled();
        site_ = c10::get_hash(own, recent_[0], recent_[1]);
        recent_ = {own, recent_[0]};
    }
    devices_begun_ |= bit;
    devices_to_plan_ |= bit;
    pageweave_manager_begin_operator(manager, site_);
}

Holds::Hold *Holds::find(Paged &paged) {
    size_t hint = paged.hold_index.load(std::memory_order_relaxed);
    if (hint < holds_.size() && holds_[hint].paged.get() == &paged)
        return &holds_[hint];
    /* The storage and the holds have the only lasting references. */
    auto found = c10::raw::intrusive_ptr::use_count(&paged) == 1
                     ? holds_.end()
                     : std::find_if(holds_.begin(), holds_.end(),
                                    [&](const Hold &each) { return each.paged.get() == &paged; });
    return found == holds_.end() ? nullptr : &*found;
}

void Holds::hold(Paged &paged, Use use) {
    c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(paged.device());
    Hold *held = find(paged);
    if (!held) {
        paged.hold_index.store(holds_.size(), std::memory_order_relaxed);
        held = &holds_.emplace_back(Hold{c10::intrusive_ptr<Paged>::reclaim_copy(&paged), stream,
                                         c10::hash_combine(site_, tensors_), use, false, true, 0});
        held->has_buffer = paged.hold();
    } else if (held->stream != stream || (use == Use::WRITE && held->use != use)) {
        /* Of a storage with no buffer, the library will hear one stream alone. */
        if (held->stream != stream && !held->has_buffer && awake_manager(paged.device()) &&
            !is_capturing(held->stream))
            held->stream.synchronize();
        cover(*held);
        held->stream = stream;
        held->pending = true;
    }
    held->use = std::max(held->use, use);
    pending_ |= held->pending && held->has_buffer;
    if (stream.id() && is_capturing(stream))
        expose(paged, PAGEWEAVE_WIRES);
}

void Holds::glance(c10::StorageImpl *storage) {
    if (is_on_card(storage))
        paged_for(*storage);
}

void Holds::use(c10::StorageImpl *storage, Use use) {
    if (!is_on_card(storage))
        return;
    begin_on(storage->device().index());
    tensors_++;
    if (Paged *paged = paged_for(*storage))
        hold(*paged, use);
}

void Holds::created(c10::StorageImpl *storage) {
    if (!is_on_card(storage))
        return;
    if (site_)
        begin_on(storage->device().index());
    tensors_++;
    if (storage->nbytes() < SMALLEST_PAGED || Paged::of(*storage))
        return;
    /* As the outermost frame ends, only the library could still want to hear of it. */
    Paged *paged = Paged::adopt(*storage, false);
    if (paged && (frames_.size() > 1 || awake_manager(paged->device())))
        hold(*paged, Use::WRITE);
}

void Holds::make_ready() {
    /* By index, since an observer of a failed allocation may run operators. */
    for (size_t i = 0; pending_ && i < holds_.size(); i++) {
        if (!holds_[i].pending || !holds_[i].has_buffer)
            continue;
        holds_[i].paged->announce(holds_[i].site, holds_[i].stream,
                                  holds_[i].use == Use::WRITE ? PAGEWEAVE_WRITES : 0);
        holds_[i].announcements++;
        holds_[i].pending = false;
    }
    pending_ = false;
    for (; devices_to_plan_; devices_to_plan_ &= devices_to_plan_ - 1) {
        auto device = static_cast<c10::DeviceIndex>(__builtin_ctzll(devices_to_plan_));
        auto stream = c10::cuda::getCurrentCUDAStream(device);
        check(pageweave_manager_plan(awake_manager(device), stream, flags_for(stream)));
    }
}

void Holds::expose(Paged &paged, unsigned flags) {
    if (frames_.empty()) {
        site_ = flags;
        tensors_ = devices_begun_ = 0;
    }
    begin_on(paged.device());
    paged.expose(c10::hash_combine(site_, ++tensors_),
                 c10::cuda::getCurrentCUDAStream(paged.device()), flags);
}

void Holds::expose(c10::StorageImpl *storage, unsigned flags) {
    if (Paged *paged = is_on_card(storage) ? paged_for(*storage) : nullptr)
        expose(*paged, flags);
}

void Holds::pointer_taken(Paged &paged) {
    Trust trust = frames_.empty() ? Trust::NONE : frames_.back().trust;
    const Hold *held = find(paged);
    if (HAS_MATERIALIZER_API) {
        renew_watches();
        unwatched_.push_back(c10::intrusive_ptr<Paged>::reclaim_copy(&paged));
    }
    if (trust == Trust::NONE)
        return expose(paged, PAGEWEAVE_ESCAPES);
    if (held && trust == Trust::SCHEMA)
        return;
    begin_on(paged.device());
    tensors_++;
    hold(paged, held && held->use == Use::READ_RAW ? Use::READ_RAW : Use::WRITE);
    make_ready();
}

bool note_pointer_taken(c10::StorageImpl &storage) {
    Paged *paged = Paged::of(storage);
    if (paged)
        Holds::of_this_thread().pointer_taken(*paged);
    return paged;
}

} // namespace pageweave::paging
