/* A paged storage's one address: promising it, handing it out, and lending it to a graph. */
#include <c10/util/ScopeExit.h>

#include <condition_variable>

#include "compat/python.h"
#include "residency/paged.h"
#include "translate.h"

namespace pageweave::paging {
namespace {

/* One for all storages, since threads hardly ever meet here. */
auto &storage_changed = *new std::condition_variable_any; /* NOLINT(bugprone-unhandled-*) */

/* An operator only queues work, so a thread that holds a storage for longer is waiting for
 * something. A mover may have to wait for the GPU, and evict. */
constexpr std::chrono::seconds PATIENCE_WITH_HOLDERS{2}, PATIENCE_WITH_A_MOVER{600};

void check_placement(pageweave_status status) {
    TORCH_CHECK_WITH(OutOfMemoryError, status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY,
                     allocator_services()->explain_shortage(pageweave_last_error()));
    check(status);
}

} // namespace

/* The thread that is waited for may need Python's lock, which is never taken under ours. */
bool Paged::await(Lock &guard, std::chrono::seconds patience, c10::function_ref<bool()> is_over) {
    while (!is_over()) {
        waiters_++;
        guard.unlock();
        bool in_time = false;
        {
            python::WithoutLock unlocked;
            Lock inner(lock_);
            in_time = storage_changed.wait_for(inner, patience, is_over);
        }
        guard.lock();
        waiters_--;
        if (!in_time)
            return is_over();
    }
    return true;
}

void Paged::wake_waiters() const {
    if (waiters_)
        storage_changed.notify_all();
}

void Paged::await_mover(Lock &guard, int own_holds) {
    auto is_free = [&] {
        return mover_ == std::thread::id() || mover_ == std::this_thread::get_id();
    };
    if (is_free())
        return;
    parked_holds_ += own_holds;
    wake_waiters();
    auto unpark = c10::make_scope_exit([&] { parked_holds_ -= own_holds; });
    TORCH_CHECK(await(guard, PATIENCE_WITH_A_MOVER, is_free),
                "pageweave: another thread has been moving this tensor for ten minutes");
}

void Paged::as_mover(Lock &guard, c10::function_ref<void()> action) {
    std::thread::id before = std::exchange(mover_, std::this_thread::get_id());
    auto done = c10::make_scope_exit([&] {
        if (!guard.owns_lock())
            guard.lock();
        mover_ = before;
        wake_waiters();
    });
    action();
}

void Paged::drop_promise() {
    pageweave_address_release(std::exchange(promised_, nullptr), device_);
}

void *Paged::identity(Identity wanted, std::atomic<unsigned> *wasted) {
    bool capturing = is_any_stream_captured();
    Lock guard(lock_);
    if (exposure_)
        return memory_;
    if (wanted == Identity::ANY)
        return promised_ ? promised_ : placeholder();
    /* A pointer that is left from a freed tensor could equal a promise that is not fresh. The
     * program would then go on to use that pointer. */
    auto is_acceptable = [&] { return wanted == Identity::KEY || is_promise_fresh_; };
    if (promised_)
        return is_acceptable() ? promised_ : nullptr;
    /* A graph has it where it lies, or may go on to, and it could not be moved meanwhile. */
    if (graphs_ || (capturing && memory_) || mover_ != std::thread::id())
        return nullptr;
    if (pageweave_address_reserve(&promised_, size_, device_, &is_promise_fresh_) != PAGEWEAVE_OK)
        return wanted == Identity::KEY ? placeholder() : nullptr;
    wasted_promises_ = wanted == Identity::LIFELONG ? wasted : nullptr;
    if (!is_acceptable())
        drop_promise();
    return promised_;
}

/* Returns with the lock held, and the data at the promised address if there still is one. */
void Paged::place(Lock &guard, const Exposure &how) {
    bool capturing = how.flags & PAGEWEAVE_CAPTURING;
    auto is_alone = [&] { return holds_ == how.own_holds + parked_holds_; };
    /* A kernel's write to the old place would be lost, which is worse than a second address. */
    if (promised_ && memory_ && memory_ != promised_ && (capturing || how.has_lent_pointer))
        drop_promise();
    bool must_move = promised_ ? memory_ != promised_ : capturing && !memory_;
    if (!must_move && (promised_ || !is_alone() || (holds_ && memory_)))
        return;
    if (promised_ && wasted_promises_)
        ++*wasted_promises_;
    as_mover(guard, [&] {
        /* The holder may be waiting for this very thread, as an operator does for its workers. */
        if (!await(guard, PATIENCE_WITH_HOLDERS, is_alone))
            return drop_promise();
        do {
            guard.unlock();
            check_placement(pageweave_buffer_place(buffer_, promised_, how.stream,
                                                   how.flags | flags_for(how.stream)));
            guard.lock();
        } while (promised_ && !memory_); /* another thread has evicted it again */
    });
    if (holds_ && memory_)
        show(memory_);
}

void Paged::fetch_without_waiting(c10::cuda::CUDAStream stream) {
    Lock guard(lock_);
    await_mover(guard, 1);
    if (!memory_)
        place(guard, {0, stream, PAGEWEAVE_CAPTURING, 1});
}

void Paged::keep_promise() {
    auto alive = storage_.lock();
    Lock guard(lock_);
    if (!alive || !is_attached() || !promised_ || holds_ || is_fixed())
        return;
    await_mover(guard, 0);
    auto stream = c10::cuda::getCurrentCUDAStream(device_);
    open(0, stream, flags_for(stream));
    if (buffer_ && !is_fixed())
        place(guard, {0, stream, PAGEWEAVE_WIRES});
}

bool Paged::has_known_taker() {
    Lock guard(lock_);
    return has_known_taker_;
}

void Paged::expose(const Exposure &how, c10::function_ref<const char *()> name_taker) {
    unsigned exposure = how.flags & (PAGEWEAVE_ESCAPES | PAGEWEAVE_WIRES);
    const char *taker = has_known_taker() ? nullptr : name_taker();
    Lock guard(lock_);
    await_mover(guard, how.own_holds);
    open(how.site, how.stream, flags_for(how.stream));
    /* It could not be paged, so it stays where it is. */
    if (!buffer_) {
        exposure_ |= exposure;
        has_known_taker_ = true;
        return;
    }
    if (!is_fixed())
        place(guard, how);
    if (taker && (!how.until_graphs_end || !graphs_))
        pageweave_buffer_name_taker(buffer_, taker);
    holds_++;
    auto unhold = c10::make_scope_exit([&] {
        if (!guard.owns_lock())
            guard.lock();
        holds_--;
        wake_waiters();
    });
    guard.unlock();
    access(how.site, how.stream, how.flags);
    bool is_lent =
        how.until_graphs_end && allocator_services()->after_graphs(how.stream, end_loan, this);
    if (is_lent)
        c10::raw::intrusive_ptr::incref(this);
    guard.lock();
    graphs_ += is_lent;
    exposure_ |= is_lent ? 0 : exposure;
    has_known_taker_ |= !is_lent;
    show(memory_);
    pageweave_buffer_leave(buffer_);
}

void Paged::end_loan(void *lent) {
    auto paged = c10::intrusive_ptr<Paged>::reclaim(static_cast<Paged *>(lent));
    /* If anything fails, the storage merely keeps its address. */
    reason_for_failure([&] {
        auto alive = paged->storage_.lock();
        Lock guard(paged->lock_);
        paged->await_mover(guard, 0);
        if (--paged->graphs_ || paged->exposure_ || !alive || !paged->is_attached())
            return;
        paged->as_mover(guard, [&] {
            guard.unlock();
            pageweave_status status = pageweave_buffer_end_escape(paged->buffer_);
            guard.lock();
            if (status != PAGEWEAVE_OK)
                paged->exposure_ = PAGEWEAVE_ESCAPES;
            else if (!paged->holds_)
                paged->show(paged->placeholder_);
        });
    });
}

} // namespace pageweave::paging
