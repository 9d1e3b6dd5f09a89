/* What PyTorch's RecordFunction is told, and what it tells the account. */
#pragma once

namespace pageweave {

void name_spans_in_the_profiler();

} // namespace pageweave
