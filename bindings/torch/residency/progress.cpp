#include "residency/progress.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>

#include "residency/owner.h"
#include "residency/streams.h"

namespace pageweave {
namespace {

/* Enough for the end of a model and its loss. Each costs about a microsecond. What the script holds
 * for longer leaves at the next save or shortage. */
constexpr int REPORTED_OPERATORS = 256;

std::atomic<uint64_t> devices_to_report{0};
std::atomic<int> reports_left{0};

std::unique_ptr<at::ObserverContext> report_operator(const at::RecordFunction & /*call*/) {
    /* Backward's acquisitions set the pace themselves. */
    if (--reports_left < 0 || torch::autograd::get_current_graph_task_id() != -1)
        stop_reporting_operators();
    uint64_t devices = devices_to_report;
    /* No error can be raised here. What fails to move is tried again at the next save. */
    for (c10::DeviceIndex device = 0; devices; device++, devices >>= 1)
        if (devices & 1)
            pageweave_manager_advance(manager_of(device), current_stream(device));
    return nullptr;
}

at::CallbackHandle operator_callback() {
    static const at::CallbackHandle handle = at::addGlobalCallback(
        at::RecordFunctionCallback(report_operator).scopes({at::RecordScope::FUNCTION}));
    return handle;
}

} // namespace

void report_next_operators(uint64_t devices) {
    if (!devices)
        return;
    reports_left = REPORTED_OPERATORS;
    devices_to_report |= devices;
    at::reenableCallback(operator_callback());
}

void stop_reporting_operators() {
    if (devices_to_report.exchange(0))
        at::disableCallback(operator_callback());
}

} // namespace pageweave
