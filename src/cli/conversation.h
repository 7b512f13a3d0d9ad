/* The conversation of `stoker chat`. */
#pragma once

#include "cli/cli.h"

/* Runs until the user leaves, and returns an exit status. Either text may be empty. */
int hold_conversation(invocation *call, stoker_model *model, slice system, slice first_message);
