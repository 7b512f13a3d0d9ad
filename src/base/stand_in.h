/* What a failed download leaves in place of a file. */
#pragma once

#include "base/file.h"

/* For a file that is not of its expected format. Fails, and says what it is, if it is empty, an
 * HTML page or a Git LFS pointer. */
stoker_status refuse_stand_in(file_map map, stoker_error *error);
