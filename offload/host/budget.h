/* How much may be pinned. The driver may cap the total, or the size of one request, or both, and
 * cannot be asked. So its caps are learned from refusals, each of which says only that its size
 * failed at its total: smaller requests are still tried. What is learned is only a hint, and
 * expires after ever more requests have gone without. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Requests of `least_size` or more are not expected to take the total past `cap`. */
typedef struct {
    size_t least_size, cap;
} pw_pin_rule;

enum { PW_PIN_RULES = 64 };

typedef struct {
    size_t limit;                    /* the option */
    pw_pin_rule rules[PW_PIN_RULES]; /* by the power of two of the size that was refused */
    size_t largest_grant, highest_total;
    size_t refused_size, refused_at; /* the last refusal, and the total that it would have made */
    size_t cap;                      /* on the total, if that is what the last refusal met */
    unsigned refusals, rules_made, misses, patience;
    bool in_force; /* from a refusal until the rules expire */
} pw_pin_budget;

pw_pin_budget pw_budget_of(size_t limit);

/* The total up to which a request of that size is worth making. */
size_t pw_budget_cap_for(const pw_pin_budget *budget, size_t size);

/* The same, but by the rules even when they have expired: for a size that is only preferred. */
size_t pw_budget_safe_cap_for(const pw_pin_budget *budget, size_t size);

/* The best guess at the total. It is under the limit if the driver has just refused. */
size_t pw_budget_cap(const pw_pin_budget *budget);

/* The total to aim for, for a caller that can make do with pieces of 1 MiB. */
size_t pw_budget_cap_in_pieces(const pw_pin_budget *budget);

/* The driver's answer to a request for `size` more than `pinned`. */
void pw_budget_granted(pw_pin_budget *budget, size_t pinned, size_t size);
void pw_budget_refused(pw_pin_budget *budget, size_t pinned, size_t size);

/* A request has gone without. Returns whether the rules expired, so that it is worth another try. A
 * request that would otherwise fail may `insist`. */
bool pw_budget_missed(pw_pin_budget *budget, bool insist);
