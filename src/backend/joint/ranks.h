/* Messages between the processes of an Open MPI job. The library is opened only in such a job, so
 * neither building nor running stoker needs it otherwise. MPI's own errors end the job. */
#pragma once

#include "backend/backend.h"
#include "base/thread.h"

/* Rank 0's knowledge of another rank. It is the `context` of that rank's device. */
typedef struct remote_rank {
    stoker_ranks *job;
    int rank;
    char key_type[16], value_type[16];
    int silence; /* in beats; the watchdog's alone */
} remote_rank;

struct stoker_ranks {
    int rank, count;
    int local_rank, local_count; /* among those on this machine */
    remote_rank *peers;          /* [count] */
    stoker_observer observer;
    bool dismissed; /* rank 0 has left */

    thread watchdog;
    mutex lock;
    condition leaving;
    bool is_leaving;
};

/* One thread at a time may talk to each rank. An empty message from rank 0 says that it leaves. */
stoker_status ranks_send(int rank, const buffer *message, stoker_error *error);
/* Replaces the buffer's content. It sleeps while it waits. */
stoker_status ranks_receive(int rank, buffer *message, stoker_error *error);
