/* What the verbose option says while the job runs, and at its exit. */
#pragma once

/* Needs the options fixed. Only the first call counts. */
void pw_start_reporting(void);
