/* The frame of a program that Python tests drive: one JSON request in, one JSON answer out, for
 * each line. A request that fails is answered with {"error": message}. */
#pragma once

#include "base/json.h"

#include <stdio.h>
#include <stdlib.h>

typedef stoker_status request_handler(void *state, const json *request, buffer *answer,
                                      stoker_error *error);

static inline int serve_lines(request_handler *handle, void *state) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        arena memory = {0};
        buffer answer = {0};
        stoker_error error;
        const json *request;
        if (json_parse(&memory, (slice){line, (size_t)size}, &request, &error) != STOKER_OK ||
            handle(state, request, &answer, &error) != STOKER_OK) {
            buffer_truncate(&answer, 0);
            json_format(&answer, "{'error':%s}", error.message);
        }
        puts(buffer_slice(&answer).data);
        fflush(stdout);
        buffer_free(&answer);
        arena_free(&memory);
    }
    free(line);
    return 0;
}

/* Bytes travel as Latin-1 strings, so that they need not be UTF-8. */
static inline void read_latin1(buffer *out, const json *string) {
    for (slice text = json_slice(string); text.size > 0;) {
        int32_t codepoint;
        text = slice_range(text, utf8_decode(text, &codepoint), text.size);
        buffer_append_char(out, (char)codepoint);
    }
}

static inline void write_latin1(buffer *out, slice bytes) {
    buffer text = {0};
    for (size_t i = 0; i < bytes.size; i++)
        buffer_append_codepoint(&text, (uint8_t)bytes.data[i]);
    json_write_string(out, buffer_slice(&text), false);
    buffer_free(&text);
}

static inline void write_tokens(buffer *out, const int32_t *tokens, size_t count) {
    buffer_append_char(out, '[');
    for (size_t i = 0; i < count; i++)
        buffer_printf(out, i ? ",%d" : "%d", tokens[i]);
    buffer_append_char(out, ']');
}
