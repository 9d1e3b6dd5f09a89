/* How much a step will have to evict, learned from the last ones, so that the write-backs can start
 * early and overlap with compute. Until the GPU has once been short, it wants nothing moved.
 *
 * The capacity is only a hint. It follows what other processes take and give back.
 *
 * The manager's lock guards it. `evicted` is what the manager has of lazy buffers on the host. */
#pragma once

#include "offload/residency/policy.h"

typedef struct {
    int device;
    size_t capacity;    /* as in pw_room */
    size_t budget;      /* what the allocator could have reserved, when that was last right */
    uint64_t checked;   /* the round of that */
    size_t demand;      /* the most that this step would have had on a GPU with room */
    size_t last_excess; /* of the step before, over capacity */
    size_t quota;
    enum { PW_NO_PASS, PW_FORWARD, PW_BACKWARD } pass;
} pw_forecast;

pw_forecast pw_forecast_for(int device);

/* Call just before `evicted` changes. */
void pw_forecast_observe(pw_forecast *forecast, size_t evicted);

/* The first forward after a backward begins a step. */
void pw_forecast_forward(pw_forecast *forecast, size_t evicted, uint64_t round);
void pw_forecast_backward(pw_forecast *forecast);
void pw_forecast_shortage(pw_forecast *forecast, uint64_t round);

/* All but the shortage. */
pw_room pw_forecast_room(pw_forecast *forecast, uint64_t round);
