/* usage: reuse_check MODEL DEVICE [PREFILL_DEVICE [LAYERS_WITH_EXPERTS_ON_THE_CPU]]
 *
 * Holds three conversations with a real graph: cold, over the cache, and all at once with drafts.
 * Prints a JSON line for each reply, for test_reuse.py to compare. */
#include "base/common.h"
#include "base/random.h"
#include "stoker.h"

#include <stdio.h>
#include <stdlib.h>

enum { CONVERSATIONS = 3, TURNS = 3, OPENING = 150, REPLY = 12, MESSAGE = 21, CONTEXT = 512 };

typedef struct conversation {
    int32_t tokens[CONTEXT];
    int count;
    stoker_reply *reply;
} conversation;

static void check(stoker_status status, const stoker_error *error) {
    if (status != STOKER_OK) {
        fprintf(stderr, "%s\n", error->message);
        exit(EXIT_FAILURE);
    }
}

/* A few tokens in a loop, so that drafts find something. */
static void append_message(conversation *self, int count, uint64_t seed) {
    for (int i = 0; i < count; i++) {
        uint64_t own = seed * 100 + (uint64_t)(i % 13);
        self->tokens[self->count++] = (int32_t)random_below(&own, 64);
    }
}

static void submit(stoker_model *model, conversation *self, bool cold) {
    stoker_error error;
    const stoker_request request = {
        .tokens = self->tokens,
        .token_count = (size_t)self->count,
        .sampling = &(stoker_sampling){0},
        .max_tokens = REPLY,
        .ignore_eos = true,
        .report_tokens = true,
        .logprobs = true,
        .reuse_limit = cold,
    };
    check(stoker_submit(model, &request, &self->reply, &error), &error);
}

static void collect(conversation *self, const char *pass) {
    stoker_error error;
    stoker_event event;
    printf("{\"pass\": \"%s\", \"tokens\": [", pass);
    for (int count = 0;;) {
        check(stoker_reply_next(self->reply, -1, &event, &error), &error);
        if (event.type == STOKER_EVENT_END)
            break;
        if (event.type != STOKER_EVENT_TOKEN)
            continue;
        printf("%s[%d, %.9g]", count ? ", " : "", event.token.token, event.token.logprob);
        self->tokens[self->count + count++] = event.token.token;
    }
    printf("], \"prompt\": %d, \"cached\": %d}\n", self->count, event.usage.cached_tokens);
    stoker_reply_free(self->reply);
    self->count += REPLY;
}

int main(int count, char **words) {
    if (count < 3)
        return 2;
    static const char *const passes[] = {"cold", "cached", "batched"};
    static conversation all[CONVERSATIONS];
    for (size_t pass = 0; pass < COUNT_OF(passes); pass++) {
        const bool together = pass == 2;
        const stoker_model_options options = {
            .device = words[2],
            .prefill_device = count > 3 && *words[3] ? words[3] : NULL,
            .cpu_expert_layers = count > 4 ? (int)strtol(words[4], NULL, 10) : 0,
            .threads = 1,
            .context = CONTEXT,
            .no_drafts = !together};
        stoker_error error;
        stoker_model *model;
        check(stoker_model_load(words[1], &options, &model, &error), &error);
        for (int turn = 0; turn < TURNS; turn++) {
            for (int i = 0; i < CONVERSATIONS; i++) {
                if (turn == 0) {
                    all[i].count = 0;
                    append_message(&all[i], OPENING, 0);
                }
                append_message(&all[i], MESSAGE, 1 + (uint64_t)turn * CONVERSATIONS + i);
                submit(model, &all[i], pass == 0);
                if (!together)
                    collect(&all[i], passes[pass]);
            }
            for (int i = 0; together && i < CONVERSATIONS; i++)
                collect(&all[i], passes[pass]);
        }
        stoker_model_free(model);
    }
    return EXIT_SUCCESS;
}
