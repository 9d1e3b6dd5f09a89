#pragma once

namespace pageweave::paging {

/* Has a lookup of a few rows read them on the host, so that the table need not come back. */
void install_embedding();

} // namespace pageweave::paging
