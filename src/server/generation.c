#include "server/generation.h"

#include "base/machine.h"
#include "base/thread.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

enum {
    WAIT_MS = 200,        /* between looks at the client's socket */
    SHARED_WAIT_MS = 20,  /* when other choices need reading too */
    MAX_TOPS = 1 << 22,   /* log probabilities held for one request */
    EVENTS_AT_ONCE = 256, /* from one choice, before the others have their turn */
};

/* Calls a function of the format, if it has it and the reply is streamed. */
#define EMIT(run, function, ...)                                                                   \
    do {                                                                                           \
        if ((run)->stream && (run)->format->function)                                              \
            (run)->format->function(run, ##__VA_ARGS__);                                           \
    } while (0)

generation *generation_create(exchange *call, const reply_format *format) {
    const double began = clock_seconds();
    generation *run = ARENA_NEW(&call->memory, generation, 1);
    if (!exchange_open_model(call, format != NULL))
        return NULL;
    const server_options *options = call->service->options;
    *run = (generation){
        .call = call,
        .format = format,
        .id = arena_printf(&call->memory, "%s%016" PRIx64,
                           format && format->id_prefix ? format->id_prefix : "", machine_entropy()),
        .created = time(NULL),
        .began = began,
        .load_seconds = clock_seconds() - began,
        .request = options->request,
        .sampling = options->sampling(options->user, call->model),
        .prompt_count = 1,
        .copies = 1,
    };
    run->request.cache_scope = call->cache_scope;
    call->generation = run;
    return run;
}

/* The arrays may move until they are complete, so the request points into them only now. */
static void complete_request(generation *run) {
    size_t calls_before = 0;
    for (size_t i = 0; i < run->messages.count; i++) {
        stoker_message *message = &run->messages.items[i];
        message->calls = message->call_count ? run->calls.items + calls_before : NULL;
        calls_before += message->call_count;
    }
    run->request.messages = run->messages.items;
    run->request.message_count = run->messages.count;
    if (!run->prompts && !run->messages.count)
        REJECT(run->call, "the conversation has no messages");
    if (run->biases.count) {
        run->sampling.biases = run->biases.items;
        run->sampling.bias_count = run->biases.count;
    }
}

slice generation_render(generation *run, int *token_count) {
    exchange *call = run->call;
    complete_request(run);
    if (exchange_failed(call))
        return (slice){0};
    buffer text = {0};
    int32_t *tokens = NULL;
    size_t count = 0;
    stoker_error error;
    exchange_check(
        call,
        stoker_render(call->model, &run->request, &text.data, &text.size, &tokens, &count, &error),
        &error);
    const char *copy = arena_copy(&call->memory, text.data, text.size);
    stoker_free(text.data);
    stoker_free(tokens);
    *token_count = (int)count;
    return (slice){copy, copy ? text.size : 0};
}

static void submit(generation *run, choice *one) {
    if (exchange_failed(run->call))
        return;
    stoker_request request = run->request;
    stoker_sampling sampling = run->sampling;
    if (sampling.seed >= 0)
        sampling.seed ^= (int64_t)(one->index % run->copies)
                         << 48; /* far from the seeds that people pick */
    request.sampling = &sampling;
    if (run->prompts) {
        const raw_prompt *prompt = &run->prompts[one->index / run->copies];
        request.prompt = prompt->text;
        request.tokens = prompt->tokens;
        request.token_count = prompt->token_count;
    }
    stoker_error error;
    exchange_check(run->call, stoker_submit(run->call->model, &request, &one->reply, &error),
                   &error);
}

stoker_usage generation_usage(const generation *run) {
    stoker_usage total = {0};
    for (int i = 0; i < run->choice_count; i++) {
        const stoker_usage *usage = &run->choices[i].usage;
        if (i % run->copies == 0) {
            total.prompt_tokens += usage->prompt_tokens;
            total.cached_tokens += usage->cached_tokens;
            total.restored_tokens += usage->restored_tokens;
            total.miss = usage->miss.tokens > total.miss.tokens ? usage->miss : total.miss;
            total.read_tokens += usage->read_tokens;
        }
        total.generated_tokens += usage->generated_tokens;
        total.reasoning_tokens += usage->reasoning_tokens;
        total.drafted_tokens += usage->drafted_tokens;
        total.accepted_tokens += usage->accepted_tokens;
        total.queue_seconds = MAX(total.queue_seconds, usage->queue_seconds);
        total.prompt_seconds = MAX(total.prompt_seconds, usage->prompt_seconds);
        total.generation_seconds = MAX(total.generation_seconds, usage->generation_seconds);
    }
    return total;
}

double usage_prompt_speed(const stoker_usage *usage) {
    const int computed = MAX(usage->read_tokens - usage->cached_tokens, 0);
    return usage->prompt_seconds > 0 ? computed / usage->prompt_seconds : 0;
}

/* The first token comes with the prompt, and takes none of this time. */
double usage_reply_speed(const stoker_usage *usage) {
    return usage->generation_seconds > 0 ? (usage->generated_tokens - 1) / usage->generation_seconds
                                         : 0;
}

static void log_reply(const generation *run, int outcome) {
    const exchange *call = run->call;
    const stoker_usage usage = generation_usage(run);
    const int computed = MAX(usage.read_tokens - usage.cached_tokens, 0);
    buffer line = {0};
    buffer_printf(&line, "%s %s: prompt %d (%d reused, %d computed at %.0f t/s), ", call->path,
                  call->model_name, usage.prompt_tokens, usage.cached_tokens, computed,
                  usage_prompt_speed(&usage));
    buffer_printf(&line, "reply %d at %.1f t/s, %.2f s", usage.generated_tokens,
                  usage_reply_speed(&usage), clock_seconds() - run->began);
    if (usage.queue_seconds >= 0.1)
        buffer_printf(&line, " (%.1f s queued)", usage.queue_seconds);
    buffer_printf(&line, ", %s", outcome_names[outcome]);
    if (outcome == OUTCOME_ERROR)
        buffer_printf(&line, ": %s", call->error.message);
    if (usage.restored_tokens)
        buffer_printf(&line, "; %d from disk", usage.restored_tokens);
    if (usage.miss.cause)
        buffer_printf(&line, "; cache miss: %s at token %d%s%s, so %d were read again in %.2f s",
                      usage.miss.cause == STOKER_MISS_CHANGED ? "the prompt changed"
                                                              : "what was kept ends",
                      usage.miss.position, usage.miss.place[0] ? " " : "", usage.miss.place,
                      usage.miss.tokens, usage.miss.seconds);
    if (call->ignored.size)
        buffer_printf(&line, "; ignored: %s", call->ignored.data);
    report(&call->service->options->model.observer,
           outcome == OUTCOME_ERROR ? STOKER_LOG_WARNING : STOKER_LOG_INFO, "%.*s",
           SLICE_ARGS(buffer_slice(&line)));
    buffer_free(&line);
}

/* Freeing a reply that has ended renders its next turn, which can wait until the answer is sent. */
static void stop_running_replies(generation *run) {
    for (choice *one = run->choices; one < run->choices + run->choice_count; one++) {
        if (one->ended)
            continue;
        stoker_reply_free(one->reply);
        one->reply = NULL;
    }
}

static void conclude(generation *run, int outcome) {
    stop_running_replies(run);
    run->done = true;
    run->call->service->outcomes[outcome]++;
    log_reply(run, outcome);
    if (run->choices[0].usage.generated_tokens)
        recent_add(run->call, &run->choices[0].usage);
}

void generation_free(generation *run) {
    if (!run)
        return;
    if (run->choice_count && !run->done)
        conclude(run, OUTCOME_CANCELLED);
    for (int i = 0; i < run->choice_count; i++) {
        choice *one = &run->choices[i];
        stoker_reply_free(one->reply);
        for (size_t j = 0; j < one->parts.count; j++)
            buffer_free(&one->parts.items[j].text);
        free(one->parts.items);
        free(one->tokens.items);
        free(one->tops.items);
    }
    free(run->messages.items);
    free(run->calls.items);
    free(run->biases.items);
}

void generation_start(generation *run) {
    exchange *call = run->call;
    complete_request(run);
    exchange_report_unread(call);
    if (run->prompt_count > MAX_CHOICES / run->copies)
        REJECT(call, "%d prompts with %d replies each exceed the limit of %d replies",
               run->prompt_count, run->copies, MAX_CHOICES);
    if (exchange_failed(call))
        return;
    const int count = run->prompt_count * run->copies;
    run->choices = ARENA_NEW(&call->memory, choice, (size_t)count);
    if (!run->choices)
        return;
    run->choice_count = count;
    for (int i = 0; i < count; i++) {
        run->choices[i] = (choice){.index = i, .reading = i % run->copies == 0};
        if (run->choices[i].reading)
            submit(run, &run->choices[i]);
    }
    if (exchange_failed(call)) {
        stop_running_replies(run);
        run->choice_count = 0;
        return;
    }
    run->last_written = clock_seconds();
    if (run->stream)
        call->content_type = run->format->stream_type ? run->format->stream_type
                                                      : "text/event-stream; charset=utf-8";
    while (!run->stream && !run->done)
        generation_advance(run);
}

/* ---- Events ---- */

static part *last_part(choice *one) {
    return one->parts.count ? &one->parts.items[one->parts.count - 1] : NULL;
}

static bool open_part(generation *run, choice *one, part opened) {
    if (last_part(one))
        EMIT(run, close, one, last_part(one));
    exchange_check_memory(run->call, ARRAY_PUSH(&one->parts, opened));
    if (exchange_failed(run->call))
        return false;
    EMIT(run, open, one, last_part(one));
    return true;
}

static void add_text(generation *run, choice *one, part_type type, slice text) {
    const bool continues = last_part(one) && last_part(one)->type == type;
    if (!text.size || (!continues && !open_part(run, one, (part){.type = type})))
        return;
    part *grown = last_part(one);
    buffer_append_slice(&grown->text, text);
    exchange_check_memory(run->call, !grown->text.failed);
    EMIT(run, delta, one, grown, text);
}

static void add_token(generation *run, choice *one, const stoker_event *event) {
    const sampled_token token = {event->token, one->tops.count, event->top_count};
    if (one->tops.count + event->top_count > (size_t)(MAX_TOPS / run->choice_count)) {
        REJECT(run->call,
               "the answer would hold more than %d log probabilities; stream it or ask for fewer",
               MAX_TOPS);
        return;
    }
    const bool stored = ARRAY_RESERVE(&one->tops, one->tops.count + event->top_count) &&
                        ARRAY_PUSH(&one->tokens, token);
    exchange_check_memory(run->call, stored);
    for (size_t i = 0; stored && i < event->top_count; i++)
        one->tops.items[one->tops.count++] = event->top[i];
}

static void end_choice(generation *run, choice *one, const stoker_event *event) {
    one->ended = true;
    one->finish = event->finish;
    if (event->finish == STOKER_FINISH_STOP) {
        one->stop.data = arena_copy(&run->call->memory, event->text.data, event->text.size);
        one->stop.size = one->stop.data ? event->text.size : 0;
    }
    if (last_part(one))
        EMIT(run, close, one, last_part(one));
    EMIT(run, finish, one);
}

static void handle_event(generation *run, choice *one, const stoker_event *event) {
    arena *memory = &run->call->memory;
    switch (event->type) {
    case STOKER_EVENT_NONE:
        return;
    case STOKER_EVENT_PROGRESS:
        if (run->wants_progress)
            EMIT(run, progress, one);
        return;
    case STOKER_EVENT_TOKEN:
        add_token(run, one, event);
        break;
    case STOKER_EVENT_TEXT:
        add_text(run, one, PART_TEXT, event->text);
        break;
    case STOKER_EVENT_REASONING:
        add_text(run, one, PART_REASONING, event->text);
        break;
    case STOKER_EVENT_CALL:
        open_part(run, one,
                  (part){.type = PART_CALL,
                         .call_id = arena_string(memory, event->call_id),
                         .name = arena_copy(memory, event->text.data, event->text.size),
                         .call_index = event->call_index});
        break;
    case STOKER_EVENT_ARGUMENTS:
        add_text(run, one, PART_CALL, event->text);
        break;
    case STOKER_EVENT_END:
        end_choice(run, one, event);
        break;
    }
    /* The other copies start once the prompt is in the cache, so that it is read only once. */
    for (int copy = 1; one->reading && copy < run->copies; copy++)
        submit(run, one + copy);
    one->reading = false;
}

static void begin_stream(generation *run) {
    if (!run->begun)
        EMIT(run, begin);
    run->begun = true;
}

/* Returns whether there was an event. */
static bool read_event(generation *run, choice *one, int timeout_ms) {
    if (!one->reply || one->ended || exchange_failed(run->call))
        return false;
    stoker_event event;
    stoker_error error;
    exchange_check(run->call, stoker_reply_next(one->reply, timeout_ms, &event, &error), &error);
    if (exchange_failed(run->call))
        return false;
    if (event.usage.prompt_tokens)
        one->usage = event.usage;
    begin_stream(run);
    handle_event(run, one, &event);
    return event.type != STOKER_EVENT_NONE;
}

/* Returns a choice that has not ended, or NULL. */
static choice *read_ready_events(generation *run, bool *any) {
    choice *running = NULL;
    for (int i = 0; i < run->choice_count; i++) {
        choice *one = &run->choices[i];
        /* What is written goes out at once, which also keeps a slow client from filling memory. */
        for (int n = 0; n < EVENTS_AT_ONCE && read_event(run, one, 0); n++) {
            *any = true;
            if (run->call->out.size)
                break;
        }
        if (!running && !one->ended)
            running = one;
    }
    return running;
}

static void keep_alive(generation *run) {
    buffer *out = &run->call->out;
    const double now = clock_seconds();
    if (!out->size && now - run->last_written >= run->call->service->options->ping_seconds) {
        const stoker_usage usage = generation_usage(run);
        if (run->format->ping)
            run->format->ping(run);
        else
            buffer_printf(out, ": read %d of %d prompt tokens\n\n", usage.read_tokens,
                          usage.prompt_tokens);
    }
    if (out->size)
        run->last_written = now;
}

void generation_advance(generation *run) {
    exchange *call = run->call;
    bool any = false;
    choice *running = read_ready_events(run, &any);
    if (running && !any && !call->out.size)
        read_event(run, running, run->choice_count > 1 ? SHARED_WAIT_MS : WAIT_MS);

    if (running ? exchange_is_abandoned(call) : exchange_failed(call)) {
        conclude(run, call->error.status == STOKER_CANCELLED ? OUTCOME_CANCELLED : OUTCOME_ERROR);
        begin_stream(run);
        EMIT(run, fail);
    } else if (!running) {
        conclude(run, (int)run->choices[0].finish);
        EMIT(run, end);
        if (!run->stream)
            run->format->whole(run);
    } else if (run->stream) {
        keep_alive(run);
    }
}

/* ---- Reading the record ---- */

slice choice_text(generation *run, const choice *one, part_type type) {
    buffer joined = {0};
    for (size_t i = 0; i < one->parts.count; i++)
        if (one->parts.items[i].type == type)
            buffer_append_slice(&joined, buffer_slice(&one->parts.items[i].text));
    return exchange_keep(run->call, &joined);
}

bool choice_was_cut(const choice *one) {
    return one->ended &&
           (one->finish == STOKER_FINISH_MAX_TOKENS || one->finish == STOKER_FINISH_CONTEXT);
}

const json *part_arguments(generation *run, const part *call_part) {
    const json *value = NULL;
    json_parse(&run->call->memory, buffer_slice(&call_part->text), &value, NULL);
    return json_is(value, JSON_OBJECT) ? value : NULL;
}
