#include "offload/host/budget.h"

#include "allocator/base/units.h"

/* In misses. A refusal is slow under WSL, so a lasting cap is soon tried only rarely. */
enum { PATIENCE_STEP = 16, MOST_PATIENCE = 4096 };

/* So many refusals are taken to say nothing of any smaller size. */
enum { EXACT_RULES = 4 };

static const pw_pin_rule no_rule = {SIZE_MAX, SIZE_MAX};

pw_pin_budget pw_budget_of(size_t limit) {
    pw_pin_budget budget = {.limit = limit, .cap = limit};
    for (size_t i = 0; i < PW_PIN_RULES; i++)
        budget.rules[i] = no_rule;
    return budget;
}

size_t pw_budget_safe_cap_for(const pw_pin_budget *budget, size_t size) {
    size_t cap = budget->limit;
    for (const pw_pin_rule *rule = budget->rules; rule < budget->rules + PW_PIN_RULES; rule++)
        if (size >= rule->least_size)
            cap = pw_min(cap, rule->cap);
    return cap;
}

size_t pw_budget_cap_for(const pw_pin_budget *budget, size_t size) {
    return budget->in_force ? pw_budget_safe_cap_for(budget, size) : budget->limit;
}

size_t pw_budget_cap(const pw_pin_budget *budget) {
    return budget->in_force ? budget->cap : budget->limit;
}

/* A size that was granted before has met a cap on the total. Smaller pieces would win little for
 * their refusals, and would leave the driver nothing for its own needs. */
size_t pw_budget_cap_in_pieces(const pw_pin_budget *budget) {
    size_t cap = pw_budget_cap_for(budget, PW_MIB);
    return budget->refused_size <= budget->largest_grant ? pw_min(cap, pw_budget_cap(budget)) : cap;
}

void pw_budget_granted(pw_pin_budget *budget, size_t pinned, size_t size) {
    size_t total = pinned + size;
    for (pw_pin_rule *rule = budget->rules; rule < budget->rules + PW_PIN_RULES; rule++)
        if (size >= rule->least_size && total > rule->cap)
            *rule = no_rule;
    budget->largest_grant = pw_max(budget->largest_grant, size);
    budget->highest_total = pw_max(budget->highest_total, total);
    budget->cap = total >= budget->refused_at ? budget->limit : pw_max(budget->cap, total);
    if (total >= budget->refused_at && size >= budget->refused_size) { /* that refusal has passed */
        budget->patience = budget->rules_made = 0;
    }
}

/* If ever smaller requests keep being refused, the next must be at most half as large, which ends
 * the search in a few refusals. A cap on size is known to lie above what has been granted. */
static size_t least_size_ruled_out(const pw_pin_budget *budget, size_t size) {
    if (size < PW_MIB)
        return 0;
    if (budget->rules_made < EXACT_RULES)
        return size;
    return pw_max(size / 2, size > budget->largest_grant ? budget->largest_grant : 0) + 1;
}

/* A cap on the total lies somewhere within the refused request, and halving the distance finds it
 * in a few refusals. But a new size that fails at a total that has been reached is too large at
 * any. */
static size_t cap_after(const pw_pin_budget *budget, size_t pinned, size_t size) {
    if (size < PW_MIB)
        return pinned;
    bool too_large = size > budget->largest_grant && pinned + size <= budget->highest_total;
    return too_large ? 0 : pinned + size / 2;
}

void pw_budget_refused(pw_pin_budget *budget, size_t pinned, size_t size) {
    if (pinned + size <= pw_budget_safe_cap_for(budget, size)) {
        pw_pin_rule *rule = &budget->rules[63 - __builtin_clzll(size)];
        rule->least_size = pw_min(rule->least_size, least_size_ruled_out(budget, size));
        rule->cap = pw_min(rule->cap, cap_after(budget, pinned, size));
        budget->rules_made++;
    }
    budget->cap = pw_max(pinned, pw_budget_safe_cap_for(budget, size));
    budget->refused_size = size;
    budget->refused_at = pinned + size;
    budget->refusals++;
    /* One refusal may be chance, so the first miss tries again. A second refusal settles that. */
    if (budget->in_force && !budget->patience)
        budget->patience = PATIENCE_STEP;
    budget->in_force = true;
}

bool pw_budget_missed(pw_pin_budget *budget, bool insist) {
    if (!budget->in_force || (budget->misses++ < budget->patience && !insist))
        return false;
    budget->patience = (unsigned)pw_min(PATIENCE_STEP * pw_max(budget->patience, 1), MOST_PATIENCE);
    budget->misses = 0;
    budget->in_force = false;
    return true;
}
