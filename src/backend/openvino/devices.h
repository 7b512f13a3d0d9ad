/* OpenVINO's devices under stoker's names. */
#pragma once

#include "backend/backend.h"

stoker_status openvino_probe(const backend_options *options, device_list *devices,
                             stoker_error *error);

/* What to install for a device that was asked for and not found, or NULL. */
const char *openvino_advice(const char *name);
