/* From the hardware that is there and the devices that work, to what the user should do. */
#pragma once

#include "base/hardware.h"
#include "base/json.h"

/* "Intel GPU" and the like. */
const char *accelerator_name(const accelerator *found);

/* Appends JSON objects with a "problem" and its "fix", between commas. `devices` is what
 * stoker_devices gives. */
void advice_write(const hardware *machine, const json *devices, buffer *out);
