/* `stoker doctor` makes its report as JSON, and each part of that has a form for people. */
#pragma once

#include "base/json.h"

typedef void doctor_describer(buffer *out, const json *part);

doctor_describer describe_system, describe_tested_device, describe_advice, describe_examined_model,
    describe_placement;
