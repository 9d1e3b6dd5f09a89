/* How much may be pinned. The driver's cap cannot be asked for, so it is learned from refusals. It
 * is only a hint: it expires after ever more requests have gone without. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    size_t limit;       /* the option */
    size_t cap;         /* what is believed possible, within that */
    size_t expired_cap; /* not searched for anew, should the driver refuse again */
    size_t refused_at;  /* the total that the last refusal would have made */
    unsigned misses, patience;
} pw_pin_budget;

pw_pin_budget pw_budget_of(size_t limit);

/* The driver's answer to a request for `size` more than `pinned`. */
void pw_budget_granted(pw_pin_budget *budget, size_t pinned, size_t size);
void pw_budget_refused(pw_pin_budget *budget, size_t pinned, size_t size);

/* A request has gone without. Returns whether the cap expired, so that it is worth another try. A
 * request that would otherwise fail may `insist`. */
bool pw_budget_missed(pw_pin_budget *budget, bool insist);
