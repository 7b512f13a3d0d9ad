/* The scheduler and the cache, turned by hand on one thread over the fake back end. */
#pragma once

#include "fake.h"

#include "tests/unit.h"

enum { CONTEXT = 1024, WEIGHT_UNITS = 101 };

#define EACH_KIND(kind) for (int kind = 0; kind < FAKE_KINDS; kind++)

typedef struct rig {
    int kind;
    fake_model model;
    engine_plan draft;
    scheduler work;
    doorbell bell;
    uint64_t seed;
} rig;

/* With any `draft_model`, a second copy of the model makes drafts. */
rig *rig_create(int kind, stoker_model_options options);
/* Every count must come back to zero. */
void rig_free(rig *self);
uint64_t least_memory(int kind, stoker_model_options options);

void turn(rig *self);
engine_job *submit(rig *self, engine_request request);
void assert_right(const rig *self, const engine_job *job);
void complete(rig *self, engine_job *job);
/* Runs a request alone, and appends its reply to `tokens` if that is not NULL. */
stoker_usage ask(rig *self, engine_request request, int32_t *tokens);
/* The tokens of a prompt that come from the cache. */
int cached(rig *self, const int32_t *tokens, int count);

enum { SLOTS = 7, TOPICS = 3 };

typedef struct crowd {
    engine_job *jobs[SLOTS];
    int32_t topics[TOPICS][CONTEXT]; /* prompts are their prefixes, and replies are written back */
    int topic_of[SLOTS];
    int cached, restored, accepted, preempted, completed;
} crowd;

void choose_topics(crowd *all, uint64_t *seed);
/* Admits, cancels, preempts and saves in random order, and checks every token. */
void stir(rig *self, crowd *all, int events);
