#include "format/ir_file.h"

#include "base/file.h"

#include <expat.h>
#include <limits.h>
#include <stdlib.h>

typedef struct edge {
    int64_t from, to, port;
} edge;

typedef struct parser {
    arena *owner;
    XML_Parser xml;
    int depth; /* <net> is 1, <layer> and <edge> are 3 */
    bool in_layer;
    ARRAY(ir_node) nodes;
    ARRAY(edge) edges;
    const char *fault;
} parser;

static void stop(parser *self, const char *fault) {
    self->fault = self->fault ? self->fault : fault;
    XML_StopParser(self->xml, false);
}

static const char *attribute(const char **attributes, const char *name) {
    for (; *attributes; attributes += 2)
        if (strcmp(*attributes, name) == 0)
            return attributes[1];
    return "";
}

/* Reads a count and the separator after it, or gives -1. */
static int64_t read_count(const char **text) {
    char *end;
    const long long count = strtoll(*text, &end, 10);
    const bool valid = end != *text && count >= 0 && count < LLONG_MAX;
    *text = end + strspn(end, ", ");
    return valid ? count : -1;
}

static int64_t count_attribute(parser *self, const char **attributes, const char *name) {
    const char *text = attribute(attributes, name);
    const int64_t count = read_count(&text);
    if (count < 0 || *text)
        stop(self, "an id, offset or size is not a number");
    return count;
}

static void read_data(parser *self, ir_node *layer, const char **attributes) {
    layer->transposes_b = strcmp(attribute(attributes, "transpose_b"), "true") == 0;
    if (strcmp(layer->type, "Const") != 0)
        return;
    layer->element = arena_string(self->owner, attribute(attributes, "element_type"));
    layer->offset = count_attribute(self, attributes, "offset");
    layer->size = count_attribute(self, attributes, "size");
    layer->rank = 0;
    for (const char *text = attribute(attributes, "shape"); *text && !self->fault;)
        if (layer->rank == IR_FILE_MAX_RANK ||
            (layer->shape[layer->rank++] = read_count(&text)) < 0)
            stop(self, "a constant has an impossible shape");
}

static void start_element(void *context, const char *name, const char **attributes) {
    parser *self = context;
    bool fits = true;
    if (++self->depth == 3)
        self->in_layer = strcmp(name, "layer") == 0;
    if (self->fault)
        return;
    if (self->depth == 1 && strcmp(name, "net") != 0) {
        stop(self, "it is not an OpenVINO model");
    } else if (self->depth == 3 && self->in_layer) {
        const ir_node layer = {count_attribute(self, attributes, "id"),
                               arena_string(self->owner, attribute(attributes, "name")),
                               arena_string(self->owner, attribute(attributes, "type"))};
        fits = ARRAY_PUSH(&self->nodes, layer);
    } else if (self->depth == 3 && strcmp(name, "edge") == 0) {
        const edge link = {count_attribute(self, attributes, "from-layer"),
                           count_attribute(self, attributes, "to-layer"),
                           count_attribute(self, attributes, "to-port")};
        fits = ARRAY_PUSH(&self->edges, link);
    } else if (self->depth == 4 && self->in_layer && strcmp(name, "data") == 0) {
        read_data(self, &self->nodes.items[self->nodes.count - 1], attributes);
    }
    if (!fits || self->owner->failed)
        stop(self, "out of memory");
}

static void end_element(void *context, const char *name) {
    (void)name;
    ((parser *)context)->depth--;
}

/* OpenVINO numbers layers in order. */
static const char *link_nodes(const parser *self, ir_node *nodes) {
    const int64_t count = (int64_t)self->nodes.count;
    for (int64_t i = 0; i < count; i++)
        if (nodes[i].id != i)
            return "its layers are not numbered in order";
    for (size_t i = 0; i < self->edges.count; i++) {
        const edge link = self->edges.items[i];
        if (link.from >= count || link.to >= count)
            return "an edge names a layer that is not there";
        if (link.port < IR_FILE_MAX_INPUTS)
            nodes[link.to].inputs[link.port] = &nodes[link.from];
        if (!nodes[link.from].reader)
            nodes[link.from].reader = &nodes[link.to];
    }
    return NULL;
}

static stoker_status parse(parser *self, const char *path, file_map text, const ir_node **nodes,
                           stoker_error *error) {
    if (text.size > INT_MAX / 2)
        return FAIL(error, STOKER_INVALID, "%s: too large for a model's XML", path);
    XML_SetUserData(self->xml, self);
    XML_SetElementHandler(self->xml, start_element, end_element);
    if (XML_Parse(self->xml, (const char *)text.data, (int)text.size, true) != XML_STATUS_OK)
        return FAIL(error, STOKER_INVALID, "%s: line %lu: %s", path,
                    XML_GetCurrentLineNumber(self->xml),
                    self->fault ? self->fault : XML_ErrorString(XML_GetErrorCode(self->xml)));
    if (self->nodes.count == 0)
        return FAIL(error, STOKER_INVALID, "%s: the model has no layers", path);
    ir_node *kept = arena_copy(self->owner, self->nodes.items, self->nodes.count * sizeof *kept);
    if (!kept)
        return FAIL_MEMORY(error);
    *nodes = kept;
    const char *fault = link_nodes(self, kept);
    return fault ? FAIL(error, STOKER_INVALID, "%s: %s", path, fault) : STOKER_OK;
}

stoker_status ir_file_read(arena *owner, const char *path, const ir_node **nodes, size_t *count,
                           stoker_error *error) {
    file_map text;
    TRY(file_map_open(path, &text, error));
    parser reading = {.owner = owner, .xml = XML_ParserCreate(NULL)};
    const stoker_status status =
        reading.xml ? parse(&reading, path, text, nodes, error) : FAIL_MEMORY(error);
    *count = reading.nodes.count;
    XML_ParserFree(reading.xml);
    free(reading.nodes.items);
    free(reading.edges.items);
    file_map_close(&text);
    return status;
}
