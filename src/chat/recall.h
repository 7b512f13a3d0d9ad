/* What a reply keeps of its request, to name the place where the cache missed, and to prepare the
 * conversation's next turn. */
#pragma once

#include "chat/prompt.h"
#include "engine/engine.h"

/* Set the first four members and zero the rest. */
typedef struct recall {
    const dialect *form;
    const tokenizer *vocabulary;
    engine *runner;
    prompt built;

    arena memory;
    stoker_request request;   /* only what shapes the prompt */
    stoker_message *messages; /* the request's, with room for two more */
    buffer answer, reasoning;
    stoker_cache_miss placed;
} recall;

stoker_status recall_keep(recall *self, const stoker_request *request, stoker_error *error);
void recall_free(recall *self);

/* Fills in `miss->place`, if there is a miss and the request had messages. */
void recall_place_miss(recall *self, stoker_cache_miss *miss);

/* Give it every event that the client gets. */
void recall_hear(recall *self, const stoker_event *event);
/* Call it after a whole answer without calls. It does nothing unless the request asked for it. */
void recall_prepare_next_turn(recall *self);
