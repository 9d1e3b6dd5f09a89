/* Holding a storage for an operator that uses only some of its rows.
 *
 * The storage then shows a window: an address from which those rows lie at their usual offsets, and
 * nothing else does. The window closes with its frame. Every other use in the meantime is checked
 * against it, and gets the whole storage if it reaches further. */
#include "residency/holds.h"
#include "translate.h"

namespace pageweave::paging {

bool Paged::open_window(const Footprint &footprint, c10::cuda::CUDAStream stream, bool writes) {
    Lock guard(lock_);
    auto is_alone = [&] {
        return holds_ == 1 && buffer_ && !is_fixed() &&
               (mover_ == std::thread::id() || (writes && mover_ == std::this_thread::get_id()));
    };
    if (!is_alone() || window_ || mover_ != std::thread::id())
        return false;
    /* Another thread could otherwise fetch the whole, and miss what is written here. */
    is_window_exclusive_ = writes;
    mover_ = writes ? std::this_thread::get_id() : mover_;
    guard.unlock();
    pageweave_window *opened = nullptr;
    void *origin = nullptr;
    pageweave_window_open(&opened, &origin, buffer_, footprint.start,
                          footprint.end - footprint.start, footprint.rows(), stream,
                          writes ? PAGEWEAVE_WRITES : 0);
    guard.lock();
    window_ = opened;
    if (opened && is_alone()) {
        show(window_origin_ = origin);
        return true;
    }
    guard.unlock();
    close_window(stream);
    return false;
}

void Paged::close_window(std::optional<c10::cuda::CUDAStream> stream) noexcept {
    Lock guard(lock_);
    pageweave_window *window = std::exchange(window_, nullptr);
    void *origin = std::exchange(window_origin_, nullptr);
    bool was_replaced = origin && shown_ != origin;
    if (origin && !was_replaced && origin != memory_)
        show(placeholder_);
    guard.unlock();
    /* The kernel may have been given the whole, of whose users the library knows only others. */
    if (was_replaced && stream)
        synchronize_quietly(*stream);
    pageweave_window_close(window);
    guard.lock();
    if (std::exchange(is_window_exclusive_, false)) {
        mover_ = std::thread::id();
        wake_waiters();
    }
}

/* A window that a kernel may yet read stays open, and any other makes room for the whole. One that
 * writes has to close, so that the whole has its changes. PyTorch's kernels run no further operator
 * on a storage between taking the pointer that they write to and their launch. */
void Holds::widen(Hold &held) {
    held.is_whole = held.pending = true;
    if (held.window && (held.window->writes || !held.window->is_pointed_at))
        close_window(held);
}

void Holds::close_window(Hold &held) noexcept {
    held.paged->close_window(held.is_whole ? std::nullopt : std::optional(held.stream));
    held.window.reset();
    open_windows_--;
}

void Holds::leave_windows() noexcept {
    for (Hold &each : holds_)
        if (each.window && each.window->opened_in == frames_.back().number)
            close_window(each);
}

bool Holds::shows(const Hold &held, const c10::TensorImpl *tensor) {
    return held.is_whole ||
           (held.window && (!tensor || (is_plain(*tensor) && held.window->footprint.spans(
                                                                 Footprint::extent_of(*tensor)))));
}

Paged *Holds::awaiting_lookup(const c10::TensorImpl &table) {
    c10::StorageImpl *storage =
        holds_.empty() ? nullptr : table.unsafe_storage().unsafeGetStorageImpl();
    Paged *paged = storage ? Paged::of(*storage) : nullptr;
    const Hold *held = paged ? find(*paged) : nullptr;
    return held && !held->is_whole && !held->window ? paged : nullptr;
}

/* The indices are among the storages that are fetched. */
std::optional<Footprint> Holds::footprint_of(const Claim &claim, const Selection &selection) {
    if (claim.tensor != selection.table)
        return Footprint::of(*claim.tensor);
    fetch_pending();
    return Footprint::of(selection, find(*claim.paged)->stream);
}

/* An inner operator cannot be trusted to need no other rows than its caller: a hook may run it. */
bool Holds::is_in_window(const Claim &claim, const Selection &selection) {
    const Hold *held = find(*claim.paged);
    if (!held->window || (claim.use == Use::WRITE && !held->window->writes) ||
        !shows(*held, claim.tensor))
        return false;
    std::optional<Footprint> needed = footprint_of(claim, selection);
    held = find(*claim.paged);
    return needed && held->window && held->window->footprint.has_rows_of(*needed);
}

/* Returns false if the operator needs the whole storage after all. */
bool Holds::serve(c10::ArrayRef<Claim> claims, Selector selector, const Selection &selection) {
    const Claim &first = claims.front();
    if (find(*first.paged)->window)
        return std::all_of(claims.begin(), claims.end(),
                           [&](const Claim &each) { return is_in_window(each, selection); });
    bool writes = first.use == Use::WRITE, is_table = first.tensor == selection.table;
    Footprint footprint = is_table ? Footprint::at_most(selection) : Footprint::of(*first.tensor);
    for (const Claim &other : claims.slice(1))
        if (is_table || other.tensor == selection.table ||
            !footprint.add(Footprint::of(*other.tensor)))
            return false;
        else
            writes |= other.use == Use::WRITE;

    bool is_lookup = is_table && selection.is_side_by_side && are_lookups_served;
    Hold *held = find(*first.paged);
    unsigned flags = (writes ? PAGEWEAVE_WRITES : 0) | (is_lookup ? PAGEWEAVE_SIDE_BY_SIDE : 0) |
                     (is_in_passing_ || held->is_noted ? PAGEWEAVE_IN_PASSING : 0);
    pageweave_extent_of_use extent =
        pageweave_buffer_choose(first.paged->buffer(), held->site, footprint.rows(), flags);
    held->is_noted |= extent != PAGEWEAVE_WHOLE;
    if (extent != PAGEWEAVE_BY_ROWS)
        return false;
    if (is_lookup || (is_table && selector == Selector::GROUPS_BY_OPERATORS))
        return true;

    std::optional<Footprint> exact =
        is_table ? footprint_of(first, selection) : std::move(footprint);
    if (!exact || find(*first.paged)->is_whole ||
        !first.paged->open_window(*exact, find(*first.paged)->stream, writes))
        return false;
    std::sort(exact->offsets.begin(), exact->offsets.end());
    find(*first.paged)->window =
        std::make_unique<Window>(Window{std::move(*exact), writes, frames_.back().number});
    open_windows_++;
    return true;
}

void Holds::serve_claims(Selector selector, const Selection &selection, bool reads_nothing) {
    /* An observer of a failed allocation may run operators meanwhile. */
    c10::SmallVector<Claim, 4> claims(claims_.begin(), claims_.end());
    claims_.clear();
    /* The table is last, since its indices may be a view that needs a window too. */
    const Paged *table = nullptr;
    for (const Claim &each : claims)
        table = each.tensor == selection.table ? each.paged : table;
    std::stable_sort(claims.begin(), claims.end(), [&](const Claim &a, const Claim &b) {
        return std::pair(a.paged == table, a.paged) < std::pair(b.paged == table, b.paged);
    });
    for (Claim *first = claims.begin(), *end = first; first != claims.end(); first = end) {
        while (end != claims.end() && end->paged == first->paged)
            end++;
        Hold &held = *find(*first->paged);
        bool can_wait = !held.is_whole && (!held.stream.stream() || flags_for(held.stream)) &&
                        !is_any_stream_captured() &&
                        !(held.stream.id() && is_capturing(held.stream));
        if (can_wait && ((reads_nothing && first->use != Use::WRITE) ||
                         serve({first, end}, selector, selection)))
            continue;
        for (const Claim &each : c10::ArrayRef<Claim>(first, end))
            hold(*each.paged, each.use);
    }
}

} // namespace pageweave::paging
