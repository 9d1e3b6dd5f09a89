#include "offload/host/budget.h"

#include "allocator/base/units.h"

/* In misses. A refusal is slow under WSL, so a lasting cap is soon tried only rarely. */
enum { PATIENCE_STEP = 16, MOST_PATIENCE = 4096 };

pw_pin_budget pw_budget_of(size_t limit) {
    return (pw_pin_budget){.limit = limit, .cap = limit, .expired_cap = limit};
}

void pw_budget_granted(pw_pin_budget *budget, size_t pinned, size_t size) {
    if (pinned + size >= budget->refused_at)
        *budget = pw_budget_of(budget->limit);
}

/* The cap lies somewhere within the refused request, or is on the size of one request. Halving
 * the distance finds it in a few refusals, and leaves the driver some for its own needs. */
void pw_budget_refused(pw_pin_budget *budget, size_t pinned, size_t size) {
    size_t guess = pinned + (size >= PW_MIB ? size / 2 : 0);
    budget->cap = pw_min(pw_min(budget->cap, guess), pw_max(budget->expired_cap, pinned));
    budget->refused_at = pinned + size;
}

bool pw_budget_missed(pw_pin_budget *budget, bool insist) {
    if (budget->cap == budget->limit || (budget->misses++ < budget->patience && !insist))
        return false;
    budget->patience = (unsigned)pw_min(PATIENCE_STEP * pw_max(budget->patience, 1), MOST_PATIENCE);
    budget->misses = 0;
    budget->expired_cap = budget->cap;
    budget->cap = budget->limit;
    return true;
}
