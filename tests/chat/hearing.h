/* Runs text through a transcript and spells out what a client would get. */
#pragma once

#include "../unit.h"
#include "chat/transcript.h"

static inline const call_syntax *syntax_named(const char *name) {
    for (const call_syntax *row = call_syntaxes; row->name; row++)
        if (strcmp(row->name, name) == 0)
            return row;
    assert_string_equal(name, generic_call_syntax.name);
    return &generic_call_syntax;
}

static inline const json *callable_tools(arena *memory, const char *list) {
    stoker_error error;
    tool_set *tools = ARENA_NEW(memory, tool_set, 1);
    assert_ok(tool_set_read(memory, &(stoker_request){.tools = list}, tools, &error));
    return &tools->callable;
}

/* Each change of event is marked: «think», «text», «call», «with» and at the end «stop». */
static inline void spell_entries(transcript *heard, stoker_event_type *last, buffer *out) {
    static const char *const labels[] = {
        [STOKER_EVENT_TEXT] = "«text»",
        [STOKER_EVENT_REASONING] = "«think»",
        [STOKER_EVENT_CALL] = "«call»",
        [STOKER_EVENT_ARGUMENTS] = "«with»",
    };
    for (size_t i = 0; i < heard->entries.count; i++) {
        const transcript_entry entry = heard->entries.items[i];
        const slice text = slice_range(buffer_slice(&heard->entry_text), entry.begin, entry.end);
        assert_int_equal(utf8_valid_size(text), text.size);
        buffer_append_string(out, entry.type == *last ? "" : labels[entry.type]);
        buffer_append_slice(out, text);
        *last = entry.type;
    }
    transcript_clear(heard);
}

/* The first `first` bytes come at once, and the rest `step` at a time. */
static inline const char *hear(arena *memory, const transcript_setup *setup, slice input,
                               size_t first, size_t step) {
    transcript heard = transcript_start(setup);
    stoker_event_type last = STOKER_EVENT_NONE;
    buffer out = {0};
    for (size_t at = 0, end = first; at < input.size; at = end, end = MIN(end + step, input.size)) {
        transcript_feed(&heard, slice_range(input, at, end));
        spell_entries(&heard, &last, &out);
    }
    transcript_finish(&heard, true);
    spell_entries(&heard, &last, &out);
    if (heard.stop.data)
        buffer_printf(&out, "«stop»%.*s", SLICE_ARGS(heard.stop));
    assert_false(transcript_failed(&heard));
    const char *spelled = arena_string(memory, buffer_slice(&out).data);
    transcript_free(&heard);
    buffer_free(&out);
    return spelled;
}

static inline void expect_at_every_cut(const transcript_setup *setup, const char *input,
                                       const char *expected) {
    const slice text = slice_of(input);
    arena memory = {0};
    for (size_t cut = 0; cut <= text.size; cut++)
        assert_string_equal(hear(&memory, setup, text, cut, text.size), expected);
    for (size_t step = 1; step <= 7; step++)
        assert_string_equal(hear(&memory, setup, text, 0, step), expected);
    arena_free(&memory);
}
