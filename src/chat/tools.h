/* A request's tools, and what their schemas say about the arguments. */
#pragma once

#include "base/json.h"

typedef struct tool_set {
    const json *list; /* as the client sent it; NULL if there are no tools */
    json callable;    /* an object: the parameters of each tool that the model may call */
} tool_set;

/* Checks `request->tools` and the choice among them. */
stoker_status tool_set_read(arena *memory, const stoker_request *request, tool_set *tools,
                            stoker_error *error);

/* A keyword that spans the parameters and may add to them, or NULL. None is enforced. */
const char *parameters_joint_rule(const json *parameters);
/* The object whose keys are the only arguments allowed, or NULL if any name will do. */
const json *parameters_known(const json *parameters);
/* The schema of one argument, or NULL. */
const json *parameters_schema(const json *parameters, slice key);

enum { ANY_TYPE = 0x7f };

/* A bit `1 << type` for each json_type that a schema may allow. "$ref" points into `document`. */
unsigned schema_types(const json *schema, const json *document);
