/* Turns a job's tokens into events, on the thread that reads the reply. */
#pragma once

#include "chat/guide.h"
#include "chat/recall.h"

struct stoker_reply {
    /* Set by whoever submits the job. The rest starts zeroed. */
    arena memory; /* what `setup` points to */
    guide_setup setup;
    const dialect *form;
    guide *steering;
    engine_job *job;
    transcript heard;
    recall asked;

    size_t entries_sent;
    int calls_sent;
    char call_id[CALL_ID_SIZE];
    stoker_usage usage;
    bool reports_tokens, ended;
    stoker_finish finish;
};
