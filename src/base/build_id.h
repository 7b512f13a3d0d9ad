/* Telling one build from another. */
#pragma once

#include "base/slice.h"

/* The linker's hash of the program or library that holds this code. Empty if it has none. */
slice build_id(void);
