#include "backend/joint/ranks.h"

#include "base/machine.h"

#include <limits.h>
#include <stdlib.h>

/* Open MPI's binary interface, which has been the same since version 3. */
#define MPI_LIBRARY "libmpi.so.40"
enum { MPI_THREAD_MULTIPLE = 3 };
typedef struct mpi_status {
    int source, tag, error, cancelled;
    size_t count;
} mpi_status;

#define MPI_CALLS(X)                                                                               \
    X(Init_thread, int *, char ***, int, int *)                                                    \
    X(Finalize, void)                                                                              \
    X(Abort, void *, int)                                                                          \
    X(Comm_rank, void *, int *)                                                                    \
    X(Comm_size, void *, int *)                                                                    \
    X(Send, const void *, int, void *, int, int, void *)                                           \
    X(Isend, const void *, int, void *, int, int, void *, void **)                                 \
    X(Request_free, void **)                                                                       \
    X(Iprobe, int, int, void *, int *, mpi_status *)                                               \
    X(Get_count, const mpi_status *, void *, int *)                                                \
    X(Recv, void *, int, void *, int, int, void *, mpi_status *)

static struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)
    MPI_CALLS(DECLARE)
    void *world, *byte;
} mpi;

enum { TAG_MESSAGE, TAG_BEAT };

/* mpirun ends the job when a process dies. Beats, one a second, find a rank that is only silent. */
enum { LONGEST_SILENCE = 15 };

static stoker_status open_library(stoker_error *error) {
    const char *reason = "it lacks a function";
    void *library = library_open(MPI_LIBRARY, &reason);
    bool is_whole = library != NULL;
#define FIND(name, ...)                                                                            \
    is_whole =                                                                                     \
        is_whole && (mpi.name = (int (*)(__VA_ARGS__))library_function(library, "MPI_" #name));
    MPI_CALLS(FIND)
    is_whole = is_whole && (mpi.world = (void *)library_function(library, "ompi_mpi_comm_world")) &&
               (mpi.byte = (void *)library_function(library, "ompi_mpi_byte"));
    return is_whole ? STOKER_OK
                    : FAIL(error, STOKER_UNSUPPORTED,
                           "mpirun started this process, but Open MPI's library will not load: %s",
                           reason);
}

/* ---- Messages ---- */

stoker_status ranks_send(int rank, const buffer *message, stoker_error *error) {
    if (message->failed || message->size > INT_MAX)
        return FAIL_MEMORY(error);
    mpi.Send(message->data, (int)message->size, mpi.byte, rank, TAG_MESSAGE, mpi.world);
    return STOKER_OK;
}

/* A probe reads the network only after it has found nothing, so it takes two to be sure. */
static bool has_arrived(int rank, int tag, mpi_status *status) {
    int arrived = 0;
    for (int probes = 0; probes < 2 && !arrived; probes++)
        mpi.Iprobe(rank, tag, mpi.world, &arrived, status);
    return arrived;
}

/* MPI's own wait would never rest. Waking costs up to half a millisecond, which only short steps
 * notice; after that a nap is a small share of the time waited so far, and so of a step. */
stoker_status ranks_receive(int rank, buffer *message, stoker_error *error) {
    const double start = clock_seconds(), eager_seconds = 0.025, longest_nap = 0.01;
    mpi_status status;
    while (!has_arrived(rank, TAG_MESSAGE, &status)) {
        const double waited = clock_seconds() - start;
        if (waited < eager_seconds)
            thread_yield();
        else
            clock_sleep(MIN(waited / 128, longest_nap));
    }
    int size = 0;
    mpi.Get_count(&status, mpi.byte, &size);
    buffer_truncate(message, 0);
    void *bytes = buffer_extend(message, (size_t)size);
    /* Without room for it, MPI finds the message too long and ends the job. */
    mpi.Recv(bytes, bytes ? size : 0, mpi.byte, rank, TAG_MESSAGE, mpi.world, &status);
    return bytes ? STOKER_OK : FAIL_MEMORY(error);
}

/* ---- The watchdog ---- */

static void exchange_beats(stoker_ranks *self, remote_rank *peer) {
    void *request;
    mpi.Isend(NULL, 0, mpi.byte, peer->rank, TAG_BEAT, mpi.world, &request);
    mpi.Request_free(&request);
    peer->silence++;
    mpi_status status;
    while (has_arrived(peer->rank, TAG_BEAT, &status)) {
        mpi.Recv(NULL, 0, mpi.byte, peer->rank, TAG_BEAT, mpi.world, &status);
        peer->silence = 0;
    }
    if (peer->silence < LONGEST_SILENCE)
        return;
    report(&self->observer, STOKER_LOG_WARNING,
           "rank %d has not answered for %d seconds, so the job ends", peer->rank, LONGEST_SILENCE);
    mpi.Abort(mpi.world, EXIT_FAILURE);
}

/* It counts beats and not the clock, so that suspending the whole job is no fault. */
static void *watch(void *argument) {
    stoker_ranks *self = argument;
    mutex_lock(&self->lock);
    while (!self->is_leaving) {
        for (int i = 0; i < self->count; i++)
            if ((i == 0) != (self->rank == 0))
                exchange_beats(self, &self->peers[i]);
        condition_wait_until(&self->leaving, &self->lock, clock_seconds() + 1);
    }
    mutex_unlock(&self->lock);
    return NULL;
}

/* ---- Joining and leaving ---- */

static int launcher_number(const char *variable) {
    const char *text = getenv(variable);
    return text ? (int)CLAMP(strtol(text, NULL, 10), 0, INT_MAX) : 0;
}

static void free_ranks(stoker_ranks *self) {
    condition_destroy(&self->leaving);
    mutex_destroy(&self->lock);
    free(self->peers);
    free(self);
}

static stoker_status start(stoker_ranks *self, stoker_error *error) {
    int provided = 0;
    mpi.Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    if (provided < MPI_THREAD_MULTIPLE)
        return FAIL(error, STOKER_UNSUPPORTED, "this Open MPI was built without threads");
    mpi.Comm_rank(mpi.world, &self->rank);
    mpi.Comm_size(mpi.world, &self->count);
    self->local_rank = launcher_number("OMPI_COMM_WORLD_LOCAL_RANK");
    self->local_count = MAX(launcher_number("OMPI_COMM_WORLD_LOCAL_SIZE"), 1);
    if (!(self->peers = calloc((size_t)self->count, sizeof *self->peers)))
        return FAIL_MEMORY(error);
    for (int i = 0; i < self->count; i++)
        self->peers[i] = (remote_rank){self, i};
    if (self->rank == 0 && launcher_number("OMPI_MCA_orte_bound_at_launch"))
        report(&self->observer, STOKER_LOG_WARNING,
               "mpirun has bound each rank to some cores; --bind-to none gives it all of them");
    return thread_start(&self->watchdog, watch, self, error);
}

stoker_status stoker_ranks_join(const stoker_observer *observer, stoker_ranks **ranks, int *rank,
                                stoker_error *error) {
    *ranks = NULL;
    *rank = 0;
    if (launcher_number("OMPI_COMM_WORLD_SIZE") < 2)
        return STOKER_OK;
    TRY(open_library(error));
    stoker_ranks *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->observer = observer ? *observer : (stoker_observer){0};
    mutex_init(&self->lock);
    condition_init(&self->leaving);
    const stoker_status status = start(self, error);
    if (status != STOKER_OK) {
        free_ranks(self);
        return status;
    }
    *ranks = self;
    *rank = self->rank;
    return STOKER_OK;
}

void stoker_ranks_leave(stoker_ranks *ranks) {
    if (!ranks)
        return;
    for (int i = 1; ranks->rank == 0 && i < ranks->count; i++)
        ranks_send(i, &(buffer){0}, NULL);
    mutex_lock(&ranks->lock);
    ranks->is_leaving = true;
    condition_wake_all(&ranks->leaving);
    mutex_unlock(&ranks->lock);
    thread_join(ranks->watchdog);
    if (ranks->rank == 0 || ranks->dismissed)
        mpi.Finalize();
    free_ranks(ranks);
}
