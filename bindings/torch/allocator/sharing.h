/* Sending blocks to other processes, and receiving theirs. */
#pragma once

#include <memory>
#include <string>

#include "compat/versions.h"

namespace pageweave::sharing {

/* What the sender's handle stands for, of which the block is a part. */
void *base_of(void *pointer);

SINCE_2_5(caching::ShareableHandle handle_for(void *pointer);)

std::shared_ptr<void> open(const std::string &handle);

/* Frees what was sent, and has since been dropped on both sides. Returns whether there was any. */
bool collect_finished();

} // namespace pageweave::sharing
