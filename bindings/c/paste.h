/* A remedy, as a line for a shell. */
#pragma once

#include "bindings/c/remedy.h"

/* VARIABLE=VALUE, with the user's other options kept. */
void pw_write_setting(pw_writer *out, const pageweave_job *job, const pw_remedy *remedy);
