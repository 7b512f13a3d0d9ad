#include "chat/dialect.h"

#include "chat/history.h"
#include "chat/pattern.h"
#include "chat/transcript.h"

/* The words are unlike any template's own. */
#define SYSTEM(text) {.role = "system", .content = {text, sizeof(text) - 1}}
#define USER(text) {.role = "user", .content = {text, sizeof(text) - 1}}
#define ANSWER(text) {.role = "assistant", .content = {text, sizeof(text) - 1}}
#define RESULT(id) {.role = "tool", .content = {"Qresult", 7}, .call_id = id}

#define SAMPLE_TOOL(name)                                                                          \
    "{\"type\":\"function\",\"function\":{\"name\":\"" name "\",\"description\":\"Qpurpose\","     \
    "\"parameters\":{\"type\":\"object\",\"properties\":{\"key\":{\"type\":\"string\","            \
    "\"description\":\"A key\"}},\"required\":[\"key\"]}}}"
#define SAMPLE_ARGUMENTS "{\"key\":\"Qvalue\"}"

static const stoker_tool_call sample_calls[] = {
    {"call_first", "qfirst", {SAMPLE_ARGUMENTS, sizeof SAMPLE_ARGUMENTS - 1}},
    {"call_second", "qsecond", {"{\"key\":\"Qother\"}", 16}},
};

typedef struct study {
    dialect *dialect;
    arena memory;
    tool_set tools;
    bool failed; /* for want of memory */
} study;

/* Absent if the template refuses. The text lives as long as the study. */
static slice sample(study *self, const stoker_message *messages, size_t count, bool with_tools) {
    const conversation talk = {
        .messages = messages,
        .message_count = count,
        .tools = with_tools ? self->tools.list : NULL,
    };
    rendering shown = {0};
    const stoker_status status =
        history_render(self->dialect, &talk, HISTORY_AS_SENT, &shown, NULL);
    const buffer *text = &shown.output.text;
    slice copy = {0};
    if (status == STOKER_OK)
        copy = (slice){arena_copy(&self->memory, buffer_slice(text).data, text->size), text->size};
    self->failed |= status == STOKER_NO_MEMORY;
    jinja_output_free(&shown.output);
    return copy.data ? copy : (slice){0};
}

#define SAMPLE(self, with_tools, ...)                                                              \
    sample(self, (const stoker_message[]){__VA_ARGS__},                                            \
           COUNT_OF(((const stoker_message[]){__VA_ARGS__})), with_tools)

/* What follows the first `word`; absent if there is none. */
static slice behind(slice text, const char *word) {
    const size_t at = text.data ? slice_find(text, slice_of(word)) : NOT_FOUND;
    return at == NOT_FOUND ? (slice){0} : slice_from(text, at + strlen(word));
}

static bool has(slice text, const char *word) {
    return behind(text, word).data != NULL;
}

static slice common_start(slice a, slice b) {
    size_t size = 0;
    while (size < a.size && size < b.size && a.data[size] == b.data[size])
        size++;
    return slice_range(a, 0, size);
}

static void learn_turns(study *self) {
    dialect *learned = self->dialect;
    learned->needs_reasoning =
        !SAMPLE(self, false, USER("Qask"), ANSWER("Qanswer"), USER("Qagain")).data;
    learned->shows_system = learned->shows_late_system = true;
    const slice early = SAMPLE(self, false, SYSTEM("Qrules"), USER("Qask"));
    const slice late = SAMPLE(self, false, SYSTEM("Qrules"), USER("Qask"), ANSWER("Qanswer"),
                              SYSTEM("Qlate"), USER("Qagain"));
    learned->shows_system = has(early, "Qrules") && has(early, "Qask");
    learned->shows_late_system = has(late, "Qrules") && has(behind(late, "Qanswer"), "Qlate");

    learned->system_needs_question =
        !has(SAMPLE(self, false, SYSTEM("Qrules"), USER("Qask"), ANSWER("Qanswer")), "Qrules");

    const slice fresh = SAMPLE(self, false, USER("Qask"));
    const slice past = SAMPLE(self, false, USER("Qask"), ANSWER("Qanswer"), USER("Qagain"));
    buffer_append_slice(&learned->after_user,
                        common_start(behind(fresh, "Qask"), behind(past, "Qask")));
    buffer_append_slice(&learned->after_answer, behind(past, "Qanswer"));
}

static void learn_reasoning(study *self, slice source) {
    dialect *learned = self->dialect;
    const reasoning_syntax *syntax = reasoning_syntaxes;
    while (syntax->clue && !has(source, syntax->clue))
        syntax++;
    learned->has_reasoning = syntax->clue != NULL;
    learned->reasoning = syntax->clue ? syntax : &generic_reasoning_syntax;

    const stoker_message thought = {
        .role = "assistant", .content = SLICE("Qanswer"), .reasoning = SLICE("Qthought")};
    if (!learned->has_reasoning || has(SAMPLE(self, false, USER("Qask"), thought), "Qthought"))
        return;
    learned->reasoning_parts = true;
    const slice shown = behind(SAMPLE(self, false, USER("Qask"), thought), "Qask");
    learned->reasoning_parts = slice_starts_with(behind(shown, syntax->opener), SLICE("Qthought"));
}

/* Whether the first call that `syntax` finds in `text` is the first sample call. */
static bool reads_back(study *self, const call_syntax *syntax, slice text) {
    transcript heard = transcript_start(&(transcript_setup){
        .parsing = {.calls = syntax,
                    .tools = &self->tools.callable,
                    .reasoning = self->dialect->reasoning,
                    .compact = true},
        .single_call = true,
    });
    transcript_feed(&heard, text);
    const bool same =
        heard.calls_ended && has(behind(buffer_slice(&heard.entry_text), "qfirst{"), "\"Qvalue\"");
    self->failed |= transcript_failed(&heard);
    transcript_free(&heard);
    return same;
}

static stoker_message calling(size_t count, slice text, slice reasoning) {
    return (stoker_message){.role = "assistant",
                            .content = text,
                            .reasoning = reasoning,
                            .calls = sample_calls,
                            .call_count = count};
}

static slice sample_call(study *self, slice text, slice reasoning) {
    const slice shown =
        SAMPLE(self, true, USER("Qask"), calling(1, text, reasoning), RESULT("call_first"));
    return behind(shown, "Qask");
}

/* The syntax in which the template shows a call, leaving set the form of call that it wants. */
static const call_syntax *find_shown_syntax(study *self) {
    dialect *learned = self->dialect;
    for (int form = 0; form < 4; form++) {
        learned->string_arguments = form & 1;
        learned->short_ids = form & 2;
        const slice turn = sample_call(self, SLICE(""), SLICE(""));
        /* Some markers count only at the very start of a reply. */
        const slice reply =
            slice_from(turn, common_start(turn, buffer_slice(&learned->after_user)).size);
        for (const call_syntax *syntax = call_syntaxes; syntax->name && turn.data; syntax++)
            if (reads_back(self, syntax, turn) || reads_back(self, syntax, reply))
                return syntax;
    }
    learned->string_arguments = learned->short_ids = false;
    return NULL;
}

static void learn_tools(study *self, slice source) {
    dialect *learned = self->dialect;
    learned->shows_tools = learned->shows_calls = true;
    learned->shows_parallel_calls = learned->shows_results = true;
    const bool lists_tools = has(SAMPLE(self, true, USER("Qask")), "qsecond");
    const call_syntax *syntax = find_shown_syntax(self);
    learned->shows_calls = syntax != NULL;
    for (const call_syntax *row = call_syntaxes; row->name && !syntax; row++)
        if (row->clue && has(source, row->clue))
            syntax = row;
    learned->calls = syntax ? syntax : &generic_call_syntax;
    learned->shows_tools = syntax && lists_tools;

    /* A template that never lists tools has rarely been tried with their results: some print any
     * role, and some leave the next turn unopened. */
    const slice result = behind(sample_call(self, SLICE(""), SLICE("")), "Qresult");
    const slice prompt = behind(SAMPLE(self, false, USER("Qask")), "Qask");
    const size_t opening = MIN(prompt.size, 8);
    const bool tried = (has(source, "'tool'") || has(source, "\"tool\"")) &&
                       slice_ends_with(result, slice_from(prompt, prompt.size - opening));
    learned->shows_results = result.data && (learned->shows_tools || tried);
    learned->shows_calls &= learned->shows_results;
    if (!learned->shows_calls)
        return;

    const slice both = SAMPLE(self, true, USER("Qask"), calling(2, SLICE(""), SLICE("")),
                              RESULT("call_first"), RESULT("call_second"));
    learned->shows_parallel_calls = has(both, "Qother");
    const slice wordy = sample_call(self, SLICE("Qtext"), SLICE("Qthought"));
    learned->text_as_reasoning = !wordy.data || has(behind(wordy, "Qresult"), "Qtext");
}

stoker_status dialect_learn(slice source, slice bos, slice eos, dialect *learned,
                            stoker_error *error) {
    *learned = (dialect){.bos = bos, .eos = eos, .calls = &generic_call_syntax};
    TRY(jinja_compile(source, &learned->template, error));
    study self = {.dialect = learned};
    const stoker_request request = {.tools =
                                        "[" SAMPLE_TOOL("qfirst") "," SAMPLE_TOOL("qsecond") "]"};
    stoker_status status = tool_set_read(&self.memory, &request, &self.tools, error);
    if (status == STOKER_OK) {
        learned->reasoning = &generic_reasoning_syntax;
        learn_turns(&self);
        learn_reasoning(&self, source);
        learn_tools(&self, source);
        if (self.failed || self.memory.failed || learned->after_user.failed ||
            learned->after_answer.failed)
            status = FAIL_MEMORY(error);
    }
    arena_free(&self.memory);
    return status;
}

void dialect_free(dialect *self) {
    jinja_free(self->template);
    buffer_free(&self->after_user);
    buffer_free(&self->after_answer);
}
