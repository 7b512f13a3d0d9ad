/* A command that mpirun has started several times. */
#include "cli/cli.h"

#include <stdlib.h>

typedef struct rank_voice {
    stoker_observer terminal;
    int rank;
} rank_voice;

static void log_as_rank(void *user, stoker_log_level level, const char *line) {
    const rank_voice *voice = user;
    report(&voice->terminal, level, "rank %d: %s", voice->rank, line);
}

static int work(invocation *call, stoker_ranks *ranks, int rank) {
    const int status = call->command->takes_lists ? invocation_prepare(call) : EXIT_SUCCESS;
    if (status != EXIT_SUCCESS)
        return status;
    rank_voice voice = {call->model.observer, rank};
    call->model.observer = (stoker_observer){log_as_rank, NULL, &voice};
    const char *path;
    stoker_error error;
    if (invocation_model_path(call, &path, &error) == STOKER_OK &&
        stoker_ranks_work(ranks, path, &call->model, &error) == STOKER_OK)
        return EXIT_SUCCESS;
    error_prefix(&error, "rank %d", rank);
    return print_failure(&error);
}

int run_on_ranks(invocation *call) {
    const stoker_observer warnings = terminal_observer(STOKER_LOG_WARNING);
    stoker_ranks *ranks;
    stoker_error error;
    int rank;
    if (stoker_ranks_join(&warnings, &ranks, &rank, &error) != STOKER_OK)
        return print_failure(&error);
    call->model.ranks = ranks;
    const int status = rank == 0 ? call->command->run(call) : work(call, ranks, rank);
    stoker_ranks_leave(ranks);
    return status;
}
