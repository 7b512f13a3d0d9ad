/* Whether work that nobody waits for would drain a battery. */
#pragma once

#include "base/common.h"

#define POWER_SUPPLIES "/sys/class/power_supply"

/* `supplies` is POWER_SUPPLIES, or a folder like it. */
bool battery_is_draining(const char *supplies);
