/* Markers that we write into messages ourselves, for templates that cannot show tools or calls.
 *
 * No text of a message may become a control token. So a marker goes through the template as a
 * placeholder that no client can guess, and takes its place afterwards as trusted text. */
#pragma once

#include "chat/syntax.h"
#include "text/jinja.h"

/* Zeroed is ready. A failure shows in markup_resolve. */
typedef struct markup {
    char key[17];
    buffer markers; /* each ends in a NUL, and its offset is in its placeholder */
} markup;

/* `calls` is an array of objects with a "name" and an object of "arguments". */
void markup_write_calls(markup *self, const call_syntax *syntax, const json *calls, buffer *out);

/* Instructions that list `tools` and show how to call one. */
void markup_write_tools(markup *self, const call_syntax *syntax, const json *tools, buffer *out);

/* Appends text in which the template will not recognise any tag. */
void markup_write_hidden(markup *self, slice text, buffer *out);

/* Replaces the placeholders in a rendered prompt. False if memory ran out. */
bool markup_resolve(const markup *self, jinja_output *output);
void markup_free(markup *self);
