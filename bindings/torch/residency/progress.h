/* A checkpoint's inputs become idle only after its end, when the script drops them. Nothing reports
 * that, so the managers are told of the operators that follow, and look again at each. */
#pragma once

#include <cstdint>

namespace pageweave {

/* Adds GPUs, a bit for each. The reports soon end by themselves. */
void report_next_operators(uint64_t devices);

void stop_reporting_operators();

} // namespace pageweave
