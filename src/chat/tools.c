#include "chat/tools.h"

#include "chat/pattern.h"

static const json no_members = {.type = JSON_OBJECT};

static const json *member_named(const json *object, slice key) {
    if (json_is(object, JSON_OBJECT))
        JSON_EACH (member, object)
            if (slice_equal(member->key, key))
                return member;
    return NULL;
}

static const json *follow_reference(slice reference, const json *document) {
    if (!slice_starts_with(reference, SLICE("#")))
        return NULL;
    for (size_t at = 2; at <= reference.size && document;) {
        const slice rest = slice_from(reference, at);
        const size_t size = MIN(slice_find(rest, SLICE("/")), rest.size);
        document = member_named(document, slice_range(rest, 0, size));
        at += size + 1;
    }
    return document;
}

/* Parameters that are only a reference take on its members, and keep their own definitions. */
static json resolve_parameters(arena *memory, const json *parameters) {
    const json *target = follow_reference(json_slice(json_get(parameters, "$ref")), parameters);
    if (!json_is(target, JSON_OBJECT) || json_get(parameters, "properties"))
        return parameters ? *parameters : (json){.type = JSON_NULL};
    json resolved = no_members;
    JSON_EACH (member, target)
        json_push(memory, &resolved, *member);
    JSON_EACH (member, parameters)
        if (slice_is(member->key, "$defs") || slice_is(member->key, "definitions"))
            json_set(memory, &resolved, member->key.data, *member);
    return resolved;
}

/* The parser searches both lists at each token of a call. */
enum { MAX_TOOLS = 4096, MAX_PARAMETERS = 1024 };

stoker_status tool_set_read(arena *memory, const stoker_request *request, tool_set *tools,
                            stoker_error *error) {
    *tools = (tool_set){.callable = no_members};
    const json *list = NULL;
    if (request->tools) {
        const stoker_status status = json_parse(memory, slice_of(request->tools), &list, error);
        if (status != STOKER_OK) {
            error_prefix(error, "tools");
            return status;
        }
        if (json_is_set(list) && !json_is(list, JSON_ARRAY))
            return FAIL(error, STOKER_INVALID, "tools must be an array");
        if (json_count(list) > MAX_TOOLS)
            return FAIL(error, STOKER_INVALID, "more than %d tools", MAX_TOOLS);
    }
    const bool required = request->tool_choice == STOKER_TOOLS_REQUIRED;
    const char *only = required ? request->required_tool : NULL;
    JSON_EACH (tool, list) {
        const json *function = json_get(tool, "function");
        const char *name = json_string(json_get(function, "name"), "");
        const json resolved = resolve_parameters(memory, json_get(function, "parameters"));
        const json *parameters = &resolved;
        if (!*name)
            return FAIL(error, STOKER_INVALID, "tools[%td] has no function.name",
                        tool - list->items);
        if (json_is_set(parameters) && !json_is(parameters, JSON_OBJECT))
            return FAIL(error, STOKER_INVALID, "the parameters of tool \"%s\" must be an object",
                        name);
        if (MAX(json_count(json_get(parameters, "properties")),
                json_count(json_get(parameters, "required"))) > MAX_PARAMETERS)
            return FAIL(error, STOKER_INVALID, "tool \"%s\" has more than %d parameters", name,
                        MAX_PARAMETERS);
        if (!only || strcmp(only, name) == 0)
            json_set(memory, &tools->callable, name, resolved);
    }
    if (memory->failed)
        return FAIL_MEMORY(error);
    if (only && tools->callable.count == 0)
        return FAIL(error, STOKER_INVALID, "tool_choice names \"%s\", which is not in tools", only);
    if (required && tools->callable.count == 0)
        return FAIL(error, STOKER_INVALID, "tool_choice requires a call, but there are no tools");
    tools->list = json_count(list) ? list : NULL;
    return STOKER_OK;
}

const char *parameters_joint_rule(const json *parameters) {
    static const char *const keywords[] = {"anyOf",
                                           "oneOf",
                                           "allOf",
                                           "if",
                                           "not",
                                           "$ref",
                                           "dependentRequired",
                                           "dependentSchemas",
                                           "patternProperties"};
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (json_get(parameters, keywords[i]))
            return keywords[i];
    return NULL;
}

/* JSON Schema allows unlisted properties by default, but in a call they are a model's mistake. */
const json *parameters_known(const json *parameters) {
    if (!json_is_set(parameters))
        return &no_members;
    const json *properties = json_get(parameters, "properties");
    const json *others = json_get(parameters, "additionalProperties");
    if (parameters_joint_rule(parameters) || (others && json_bool(others, true)))
        return NULL;
    if (json_is(properties, JSON_OBJECT))
        return properties;
    return others ? &no_members : NULL;
}

const json *parameters_schema(const json *parameters, slice key) {
    const json *schema = member_named(json_get(parameters, "properties"), key);
    if (!schema && !parameters_joint_rule(parameters))
        schema = json_get(parameters, "additionalProperties");
    return json_is(schema, JSON_OBJECT) ? schema : NULL;
}

static unsigned type_bits(const json *name) {
    static const char *const names[] = {
        [JSON_NULL] = "null",     [JSON_BOOL] = "boolean",  [JSON_INTEGER] = "integer",
        [JSON_REAL] = "number",   [JSON_STRING] = "string", [JSON_ARRAY] = "array",
        [JSON_OBJECT] = "object",
    };
    for (unsigned type = 0; type < COUNT_OF(names); type++)
        if (slice_is(json_slice(name), names[type]))
            return 1U << type;
    return ANY_TYPE;
}

/* `budget` bounds the schemas visited, since references can form cycles. */
static unsigned types_within(const json *schema, const json *document, int *budget) {
    if (--*budget < 0)
        return ANY_TYPE;
    const json *type = json_get(schema, "type"), *constant = json_get(schema, "const");
    const json *reference = json_get(schema, "$ref");
    if (json_is(type, JSON_STRING))
        return type_bits(type);
    if (constant)
        return 1U << constant->type;
    if (reference)
        return types_within(follow_reference(json_slice(reference), document), document, budget);

    unsigned types = 0;
    JSON_EACH (name, type)
        types |= type_bits(name);
    if (types)
        return types;
    JSON_EACH (value, json_get(schema, "enum"))
        types |= 1U << value->type;
    JSON_EACH (choice, json_get(schema, "anyOf"))
        types |= types_within(choice, document, budget);
    JSON_EACH (choice, json_get(schema, "oneOf"))
        types |= types_within(choice, document, budget);
    types = types ? types : ANY_TYPE;
    JSON_EACH (part, json_get(schema, "allOf"))
        types &= types_within(part, document, budget);
    return types ? types : ANY_TYPE;
}

unsigned schema_types(const json *schema, const json *document) {
    int budget = 100;
    return types_within(schema, document, &budget);
}
