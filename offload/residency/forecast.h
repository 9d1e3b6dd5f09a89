/* How much a step will have to spill, learned from the last ones, so that the copies can start
 * early and overlap with compute. Until the card has once been short, it wants nothing moved.
 *
 * The ledger's lock guards it. `away` is what the ledger has on the host alone. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    int device;
    size_t capacity;    /* what can be allocated with headroom free; 0 until a shortage */
    size_t demand;      /* the most that this step would have had on a card with room */
    size_t last_excess; /* of the step before, over capacity */
    size_t quota;       /* to send from the start of this step's forward */
    bool in_backward;
} pw_forecast;

pw_forecast pw_forecast_for(int device);

/* Call just before `away` changes. */
void pw_forecast_observe(pw_forecast *forecast, size_t away);

/* The first forward after a backward begins a step. */
void pw_forecast_forward(pw_forecast *forecast, size_t away);
void pw_forecast_backward(pw_forecast *forecast);
void pw_forecast_shortage(pw_forecast *forecast);

bool pw_forecast_wants_more(const pw_forecast *forecast, size_t leaving, size_t away);
bool pw_forecast_has_room(const pw_forecast *forecast, size_t size);
