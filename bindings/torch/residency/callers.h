/* Naming whoever takes an address, for the out-of-memory error. */
#pragma once

namespace pageweave::paging {

/* A file and a line, or else a library. The text is never freed. Python's lock is waited for only
 * if `may_wait`, because foreign code may hold a lock for which that one's owner is waiting. */
const char *name_taker(bool may_wait);

} // namespace pageweave::paging
