#include "offload/residency/forecast.h"

#include "allocator/device.h"
#include "offload/residency/tuning.h"

pw_forecast pw_forecast_for(int device) {
    return (pw_forecast){.device = device, .last_excess = SIZE_MAX};
}

/* Measuring anew would not do: only a full GPU shows how much partly used pages waste. */
static void follow_budget(pw_forecast *forecast, uint64_t round) {
    size_t budget = 0;
    forecast->checked = round;
    if (pw_device_budget(forecast->device, &budget) != PAGEWEAVE_OK)
        return;
    forecast->capacity =
        pw_max(1, pw_saturating_sub(forecast->capacity + budget, forecast->budget));
    forecast->quota =
        pw_saturating_sub(forecast->quota, pw_saturating_sub(budget, forecast->budget));
    forecast->budget = budget;
}

void pw_forecast_observe(pw_forecast *forecast, size_t evicted) {
    forecast->demand = pw_max(forecast->demand, pw_device_take_peak(forecast->device) + evicted);
}

void pw_forecast_forward(pw_forecast *forecast, size_t evicted, uint64_t round) {
    if (forecast->pass == PW_FORWARD)
        return;
    forecast->pass = PW_FORWARD;
    pw_forecast_observe(forecast, evicted);
    if (forecast->capacity) {
        follow_budget(forecast, round);
        /* The lesser of two steps, so that one long batch does not make the next one copy. */
        size_t excess = pw_saturating_sub(forecast->demand, forecast->capacity);
        forecast->quota = pw_min(excess, forecast->last_excess);
        forecast->last_excess = excess;
    }
    forecast->demand = 0;
}

void pw_forecast_backward(pw_forecast *forecast) {
    forecast->pass = PW_BACKWARD;
    forecast->quota = 0;
}

void pw_forecast_shortage(pw_forecast *forecast, uint64_t round) {
    size_t largest = 0, budget = 0;
    if (pageweave_largest_block(forecast->device, &largest) != PAGEWEAVE_OK ||
        pw_device_budget(forecast->device, &budget) != PAGEWEAVE_OK)
        return;
    forecast->capacity = pw_max(1, pw_device_allocated(forecast->device) + largest);
    forecast->budget = budget;
    forecast->checked = round;
}

pw_room pw_forecast_room(pw_forecast *forecast, uint64_t round) {
    if (!forecast->capacity)
        return (pw_room){0};
    if (round - forecast->checked >= PW_ROUNDS_UNTIL_STALE)
        follow_budget(forecast, round);
    size_t margin = pw_min(PW_LARGEST_MARGIN, pw_window(forecast->capacity));
    return (pw_room){.capacity = forecast->capacity,
                     .allocated = pw_device_allocated(forecast->device),
                     .margin = forecast->pass == PW_BACKWARD ? margin : 0,
                     .quota = forecast->quota};
}
