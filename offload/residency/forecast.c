#include "offload/residency/forecast.h"

#include "allocator/device.h"

/* Kept free, so that a copy has some time to end before its block is needed. */
static size_t margin(const pw_forecast *forecast) {
    return pw_min(128 * PW_MIB, forecast->capacity / 64);
}

static size_t in_use(const pw_forecast *forecast) {
    pageweave_device_stats stats;
    pageweave_get_device_stats(forecast->device, &stats, sizeof stats);
    return (size_t)stats.allocated_bytes[PAGEWEAVE_ALL].current;
}

static void measure_capacity(pw_forecast *forecast) {
    size_t largest = 0;
    if (pageweave_largest_block(forecast->device, &largest) == PAGEWEAVE_OK)
        forecast->capacity = pw_max(1, in_use(forecast) + largest);
}

pw_forecast pw_forecast_for(int device) {
    return (pw_forecast){.device = device, .last_excess = SIZE_MAX, .in_backward = true};
}

void pw_forecast_observe(pw_forecast *forecast, size_t away) {
    pw_device *device = pw_device_peek(forecast->device);
    if (!device)
        return;
    pw_lock(&device->lock);
    forecast->demand = pw_max(forecast->demand, device->recent_peak + away);
    device->recent_peak = 0;
    pw_unlock(&device->lock);
}

void pw_forecast_forward(pw_forecast *forecast, size_t away) {
    if (!forecast->in_backward)
        return;
    forecast->in_backward = false;
    pw_forecast_observe(forecast, away);
    if (forecast->capacity) {
        /* The lesser of two steps, so that one long batch does not make the next one copy. */
        size_t excess = pw_excess(forecast->demand, forecast->capacity);
        forecast->quota = pw_min(excess, forecast->last_excess);
        forecast->last_excess = excess;
    }
    forecast->demand = 0;
}

void pw_forecast_backward(pw_forecast *forecast) {
    forecast->in_backward = true;
    forecast->quota = 0;
}

void pw_forecast_shortage(pw_forecast *forecast) { measure_capacity(forecast); }

bool pw_forecast_wants_more(const pw_forecast *forecast, size_t leaving, size_t away) {
    return forecast->capacity &&
           (leaving + away < forecast->quota ||
            in_use(forecast) + margin(forecast) > forecast->capacity + leaving);
}

bool pw_forecast_has_room(const pw_forecast *forecast, size_t size) {
    return in_use(forecast) + size + 2 * margin(forecast) <= forecast->capacity;
}
