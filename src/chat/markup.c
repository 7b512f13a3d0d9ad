#include "chat/markup.h"

#include "base/machine.h"
#include "chat/pattern.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { KEY_SIZE = 16, OFFSET_SIZE = 8 };

static const json_style spaced = {.item_separator = ", ", .key_separator = ": "};

static void write_marker(markup *self, slice marker, buffer *out) {
    if (!self->key[0])
        snprintf(self->key, sizeof self->key, "%016" PRIx64, machine_entropy());
    buffer_printf(out, "%s%08zx", self->key, self->markers.size);
    buffer_append_slice(&self->markers, marker);
    buffer_append_char(&self->markers, '\0');
}

static void write_pattern(markup *self, const char *pattern, slice name, buffer *out) {
    buffer before = {0}, after = {0};
    pattern_write(pattern, &before, &after);
    write_marker(self, buffer_slice(&before), out);
    json_write_escaped(out, name, false);
    write_marker(self, buffer_slice(&after), out);
    out->failed |= before.failed || after.failed;
    buffer_free(&before);
    buffer_free(&after);
}

static void write_value(markup *self, const call_syntax *syntax, const json *value, buffer *out) {
    const bool python = syntax->notation == NOTATION_LITERAL && !syntax->quote;
    if (value->type == JSON_STRING && (syntax->notation == NOTATION_TAGGED || syntax->quote)) {
        write_marker(self, slice_of(syntax->quote), out);
        buffer_append_slice(out, value->string);
        write_marker(self, slice_of(syntax->quote), out);
    } else if (python && value->type == JSON_BOOL) {
        buffer_append_string(out, value->boolean ? "True" : "False");
    } else if (python && value->type == JSON_NULL) {
        buffer_append_string(out, "None");
    } else {
        json_write(out, value, &spaced);
    }
    write_pattern(self, syntax->value_close, SLICE(""), out);
}

void markup_write_calls(markup *self, const call_syntax *syntax, const json *calls, buffer *out) {
    JSON_EACH (call, calls) {
        const bool first = call == calls->items, last = call + 1 == call_end;
        if (!first && !syntax->next)
            buffer_append_char(out, '\n');
        write_pattern(self, first || !syntax->next ? syntax->open : syntax->next,
                      json_slice(json_get(call, "name")), out);
        const json *arguments = json_get(call, "arguments");
        JSON_EACH (value, arguments) {
            write_pattern(self, value == arguments->items ? syntax->first_key : syntax->next_key,
                          value->key, out);
            write_value(self, syntax, value, out);
        }
        write_pattern(self, syntax->arguments_close, SLICE(""), out);
        if (last || !syntax->next)
            write_pattern(self, syntax->close, SLICE(""), out);
    }
}

void markup_write_tools(markup *self, const call_syntax *syntax, const json *tools, buffer *out) {
    buffer_append_string(out, "You have access to the following functions:\n<tools>\n");
    JSON_EACH (tool, tools) {
        json_write(out, json_get(tool, "function"), &spaced);
        buffer_append_char(out, '\n');
    }
    buffer_append_string(out, "</tools>\n\nTo call a function, reply in exactly this form:\n");

    json value = json_of_string("value");
    value.key = SLICE("parameter_name");
    json members[] = {
        json_of_string("function_name"),
        {.type = JSON_OBJECT, .key = SLICE("arguments"), .items = &value, .count = 1}};
    members[0].key = SLICE("name");
    json call = {.type = JSON_OBJECT, .items = members, .count = COUNT_OF(members)};
    markup_write_calls(self, syntax, &(json){.type = JSON_ARRAY, .items = &call, .count = 1}, out);
    buffer_append_string(out, "\nIts result will come in the next message. When you have what you "
                              "need, or no function helps, answer in plain text.");
}

void markup_write_hidden(markup *self, slice text, buffer *out) {
    for (size_t at = 0; at < text.size; at++) {
        buffer_append_char(out, text.data[at]);
        if (text.data[at] == '<')
            write_marker(self, SLICE(""), out);
    }
}

static void append_untrusted(jinja_output *output, slice text) {
    const size_t begin = output->text.size;
    buffer_append_slice(&output->text, text);
    if (text.size && !ARRAY_PUSH(&output->untrusted, (text_range){begin, output->text.size}))
        output->text.failed = true;
}

static void resolve_range(const markup *self, slice text, jinja_output *output) {
    for (size_t at; (at = slice_find(text, slice_of(self->key))) != NOT_FOUND &&
                    at + KEY_SIZE + OFFSET_SIZE <= text.size;) {
        char digits[OFFSET_SIZE + 1] = {0};
        memcpy(digits, text.data + at + KEY_SIZE, OFFSET_SIZE);
        const size_t offset = strtoul(digits, NULL, 16);
        append_untrusted(output, slice_range(text, 0, at));
        if (offset < self->markers.size)
            buffer_append_string(&output->text, self->markers.data + offset);
        text = slice_from(text, at + KEY_SIZE + OFFSET_SIZE);
    }
    append_untrusted(output, text);
}

bool markup_resolve(const markup *self, jinja_output *output) {
    if (!self->key[0])
        return true;
    const slice text = buffer_slice(&output->text);
    jinja_output resolved = {0};
    size_t done = 0;
    for (size_t i = 0; i < output->untrusted.count; i++) {
        const text_range range = output->untrusted.items[i];
        buffer_append_slice(&resolved.text, slice_range(text, done, range.begin));
        resolve_range(self, slice_range(text, range.begin, range.end), &resolved);
        done = range.end;
    }
    buffer_append_slice(&resolved.text, slice_from(text, done));
    jinja_output_free(output);
    *output = resolved;
    return !resolved.text.failed && !self->markers.failed;
}

void markup_free(markup *self) {
    buffer_free(&self->markers);
}
