/* Shows one reply as it arrives. */
#include "base/console.h"
#include "cli/cli.h"

/* How soon Ctrl-C is noticed while no token comes. */
enum { POLL_MS = 100 };

stoker_request invocation_request(const invocation *call, const stoker_sampling *sampling) {
    return (stoker_request){
        .sampling = sampling,
        .max_tokens = call->max_tokens,
        .reasoning = call->reasoning,
        .reasoning_budget = call->reasoning_budget,
        .prepares_next_turn = !call->no_preparing,
    };
}

void answer_free(answer *given) {
    buffer_free(&given->text);
    buffer_free(&given->reasoning);
}

static bool ends_inside_line(const buffer *text) {
    return text->size && !slice_ends_with(buffer_slice(text), SLICE("\n"));
}

static void close_reasoning(const invocation *call, const answer *given) {
    if (!call->quiet && given->reasoning.size && !given->text.size)
        print_aside(ends_inside_line(&given->reasoning) ? SLICE("\n\n") : SLICE("\n"));
}

static stoker_status show_event(const invocation *call, const stoker_event *event, answer *given,
                                stoker_error *error) {
    const stoker_usage *usage = &event->usage;
    if (event->type == STOKER_EVENT_TEXT && event->text.size) {
        close_reasoning(call, given);
        buffer_append_slice(&given->text, event->text);
        if (!print_text(event->text))
            return FAIL(error, STOKER_IO, "cannot write to standard output");
    } else if (event->type == STOKER_EVENT_REASONING) {
        buffer_append_slice(&given->reasoning, event->text);
        if (!call->quiet)
            print_aside(event->text);
    } else if (!call->quiet && (event->type == STOKER_EVENT_PROGRESS || !usage->generated_tokens)) {
        progress_show("reading the prompt", (uint64_t)usage->read_tokens,
                      (uint64_t)usage->prompt_tokens);
    }
    return given->text.failed || given->reasoning.failed ? FAIL_MEMORY(error) : STOKER_OK;
}

static void print_speeds(const stoker_usage *usage) {
    buffer line = {0};
    buffer_printf(&line, "[prompt: %d tokens", usage->prompt_tokens);
    if (usage->cached_tokens)
        buffer_printf(&line, ", %d cached", usage->cached_tokens);
    if (usage->restored_tokens)
        buffer_printf(&line, " (%d from disk)", usage->restored_tokens);
    if (usage->prompt_seconds > 0)
        buffer_printf(&line, ", %.1f/s",
                      (usage->read_tokens - usage->cached_tokens) / usage->prompt_seconds);
    buffer_printf(&line, "; reply: %d tokens", usage->generated_tokens);
    if (usage->generation_seconds > 0)
        buffer_printf(&line, ", %.1f/s", (usage->generated_tokens - 1) / usage->generation_seconds);
    if (usage->drafted_tokens)
        buffer_printf(&line, ", %d of %d drafts right", usage->accepted_tokens,
                      usage->drafted_tokens);
    buffer_append_string(&line, "]\n");
    print_aside(buffer_slice(&line));
    buffer_free(&line);
}

static void print_ending(const invocation *call, const stoker_model *model,
                         const stoker_event *end) {
    if (end->finish == STOKER_FINISH_CONTEXT)
        print_line("warning: the reply was cut off, because the context of %d tokens is full (-c)",
                   stoker_model_get_info(model)->context);
    if (end->finish == STOKER_FINISH_MAX_TOKENS && call->max_tokens > 0)
        print_line("warning: the reply was cut off at the limit of %d tokens (-n)",
                   call->max_tokens);
    if (!call->quiet)
        print_speeds(&end->usage);
}

stoker_status answer_request(const invocation *call, stoker_model *model,
                             const stoker_request *request, answer *given, stoker_error *error) {
    stoker_reply *reply;
    TRY(stoker_submit(model, request, &reply, error));
    stoker_event event = {0};
    stoker_status status = STOKER_OK;
    while (status == STOKER_OK && event.type != STOKER_EVENT_END &&
           !(given->interrupted = console_take_interrupt())) {
        status = stoker_reply_next(reply, POLL_MS, &event, error);
        if (status == STOKER_OK)
            status = show_event(call, &event, given, error);
    }
    stoker_reply_free(reply);
    progress_clear();
    close_reasoning(call, given);
    if (ends_inside_line(&given->text) || given->interrupted)
        print_text(SLICE("\n"));
    if (status == STOKER_OK && !given->interrupted)
        print_ending(call, model, &event);
    return status;
}
