/* Turns the options for several devices into a seating, and finds how much of a model must leave
 * GPUs that are too small for it. */
#include "engine/spread.h"

#include "backend/joint/remote.h"
#include "engine/seats.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Room for this much is kept on the GPUs, unless the user chose a context. */
enum { AGENT_CONTEXT = 16384 };

/* llama.cpp's tools take either. */
#define SEPARATORS ",/"

static bool is_automatic(const stoker_model_options *options) {
    return !options->device || strcmp(options->device, "auto") == 0;
}

static bool is_gpu(const device *target) {
    return target->kind == DEVICE_DISCRETE_GPU || target->kind == DEVICE_INTEGRATED_GPU;
}

static bool has_experts(const graph *model) {
    for (size_t i = 0; i < model->nodes.count; i++)
        if (model->nodes.items[i].kind == OP_EXPERTS)
            return true;
    return false;
}

static seating empty_seating(const plan_request *request) {
    const int asked = has_experts(request->model) ? request->options->cpu_expert_layers : 0;
    return (seating){.request = request,
                     .host_layers = BY_SHARE,
                     .expert_layers = CLAMP(asked, 0, request->model->layer_count)};
}

/* ---- Finding the seats ---- */

static stoker_status find_named(const plan_request *request, slice name, device *found,
                                stoker_error *error) {
    const backend_options options = plan_backend_options(request);
    char own[sizeof found->name + 1];
    snprintf(own, sizeof own, "%.*s", SLICE_ARGS(name));
    if (slice_is(name, "auto"))
        return FAIL(error, STOKER_INVALID, "auto cannot be one of several devices; name each");
    return device_find(own, &options, found, error);
}

static stoker_status add_seat(seating *self, const device *target, stoker_error *error) {
    if (self->count == MAX_SEATS)
        return FAIL(error, STOKER_INVALID, "at most %d devices can share a model", MAX_SEATS);
    self->seats[self->count++] = (seat){*target, (double)MAX(target->memory_free, 1)};
    return STOKER_OK;
}

static stoker_status seat_list(seating *self, const char *list, stoker_error *error) {
    for (;; list++) {
        const size_t size = strcspn(list, SEPARATORS);
        device found;
        TRY(find_named(self->request, slice_trim((slice){list, size}), &found, error));
        TRY(add_seat(self, &found, error));
        list += size;
        if (!*list)
            return STOKER_OK;
    }
}

/* The discrete GPUs or else an integrated one, all of one back end, which lists none twice. */
static stoker_status seat_gpus(seating *self, stoker_error *error) {
    const backend_options options = plan_backend_options(self->request);
    stoker_status status = STOKER_OK;
    for (const backend *const *each = backends; *each && self->count == 0; each++) {
        device_list found = {0};
        (*each)->probe(&options, &found, NULL);
        for (size_t i = 0; i < found.count && status == STOKER_OK; i++)
            if (found.items[i].kind == DEVICE_DISCRETE_GPU)
                status = add_seat(self, &found.items[i], error);
        for (size_t i = 0; i < found.count && self->count == 0; i++)
            if (is_gpu(&found.items[i]))
                status = add_seat(self, &found.items[i], error);
        free(found.items);
    }
    return status;
}

static stoker_status read_shares(seating *self, const char *text, stoker_error *error) {
    int count = 0;
    for (const char *at = text;; at++) {
        char *end;
        const double share = strtod(at, &end);
        if (end == at || !(share >= 0 && share < 1e15) || !strchr(SEPARATORS, *end))
            return FAIL(error, STOKER_INVALID,
                        "the shares must be numbers such as 3,1, and not \"%s\"", text);
        if (count < self->count)
            self->seats[count].share = share;
        count++;
        if (!*(at = end))
            break;
    }
    self->counts_layers = true;
    return count == self->count
               ? STOKER_OK
               : FAIL(error, STOKER_INVALID, "there are %d share%s for %d device%s", count,
                      count == 1 ? "" : "s", self->count, self->count == 1 ? "" : "s");
}

static void move_seat(seating *self, int from, int to) {
    const seat moved = self->seats[from];
    for (int step_by = to > from ? 1 : -1; from != to; from += step_by)
        self->seats[from] = self->seats[from + step_by];
    self->seats[to] = moved;
}

/* The CPU comes first wherever it was listed, since the output is the largest matrix. One that was
 * not listed gets no share. */
static stoker_status seat_host_first(seating *self, stoker_error *error) {
    int host = 0;
    while (host < self->count && self->seats[host].target.backend != &cpu_backend)
        host++;
    if (host == self->count) {
        device cpu;
        TRY(find_named(self->request, SLICE("cpu"), &cpu, error));
        TRY(add_seat(self, &cpu, error));
        self->seats[host].share = 0;
    }
    move_seat(self, host, 0);
    return STOKER_OK;
}

/* ---- Planning ---- */

static stoker_status plan_seating(const seating *self, const char *reason, engine_plan *plan,
                                  stoker_error *error) {
    device joined;
    TRY(seating_join(self, &joined, error));
    const stoker_status status = plan_for_device(self->request, &joined, plan, error);
    if (status == STOKER_OK) {
        snprintf(plan->reason, sizeof plan->reason, "%s", reason);
    } else {
        seating_release(&joined);
        plan->target = (device){0};
    }
    return status;
}

/* First the experts leave for the CPU, layer by layer, and then whole layers. */
static void retreat(seating *self, int least_experts, int least_layers, int steps) {
    const graph *model = self->request->model;
    const int expert_steps = has_experts(model) ? model->layer_count : 0;
    self->expert_layers = CLAMP(steps, least_experts, expert_steps);
    self->host_layers = MAX(steps - expert_steps, least_layers);
}

int spread_context(const plan_request *request) {
    const int asked = request->options->context;
    return asked ? asked : MIN(request->model->trained_context, AGENT_CONTEXT);
}

static stoker_status fits_gpus(const seating *self, bool *fits, stoker_error *error) {
    const plan_request *request = self->request;
    device joined;
    TRY(seating_join(self, &joined, error));
    const stoker_status status =
        plan_fits_gpus(request, &joined, spread_context(request), fits, error);
    seating_release(&joined);
    return status;
}

/* Gives the CPU as little as it can. If nothing is enough, the last try is left to be refused. */
static stoker_status plan_by_memory(seating *self, int least_layers, engine_plan *plan,
                                    stoker_error *error) {
    const graph *model = self->request->model;
    const int least_experts = self->expert_layers, gpus = self->count - 1;
    int low = 0;
    int high =
        (has_experts(model) ? model->layer_count : 0) + MAX(model->layer_count + 1 - gpus, 0);
    while (low < high) {
        const int middle = (low + high) / 2;
        bool fits = false;
        retreat(self, least_experts, least_layers, middle);
        TRY(fits_gpus(self, &fits, error));
        if (fits)
            high = middle;
        else
            low = middle + 1;
    }
    retreat(self, least_experts, least_layers, low);
    const bool as_asked = self->expert_layers == least_experts && self->host_layers == least_layers;
    return plan_seating(self, as_asked ? "by free memory" : "the CPU takes what does not fit", plan,
                        error);
}

stoker_status plan_overflow(const plan_request *request, const device *gpus, int count,
                            engine_plan *plan, stoker_error *error) {
    seating self = empty_seating(request);
    for (int i = 0; i < count; i++)
        TRY(add_seat(&self, &gpus[i], error));
    TRY(seat_host_first(&self, error));
    return plan_by_memory(&self, 0, plan, error);
}

static stoker_status plan_seats(seating *self, engine_plan *plan, stoker_error *error) {
    const stoker_model_options *options = self->request->options;
    const int layers = self->request->model->layer_count + 1;
    if (options->shares)
        TRY(read_shares(self, options->shares, error));
    TRY(seat_host_first(self, error));
    const bool names_cpu = self->seats[0].share > 0;
    bool only_gpus = self->count > 1;
    for (int i = 1; i < self->count; i++)
        only_gpus &= is_gpu(&self->seats[i].target);
    if (options->device_layers > 0 && self->count > 1)
        self->host_layers = MAX(layers - options->device_layers, 0);
    else if (only_gpus && !options->shares && (names_cpu || is_automatic(options)))
        return plan_by_memory(self, names_cpu && !self->expert_layers, plan, error);
    return plan_seating(self, "as asked", plan, error);
}

/* ---- Ranks ---- */

stoker_status spread_rank_device(const plan_request *request, device *found, stoker_error *error) {
    const stoker_model_options *options = request->options;
    const stoker_ranks *job = options->ranks;
    seating self = empty_seating(request);
    if (is_automatic(options))
        TRY(seat_gpus(&self, error));
    if (self.count == 0)
        TRY(seat_list(&self, is_automatic(options) ? "cpu" : options->device, error));
    if ((self.count > 1 && !is_automatic(options)) || options->prefill_device ||
        options->device_layers || self.expert_layers)
        return FAIL(
            error, STOKER_UNSUPPORTED,
            "under mpirun each rank runs whole layers on one device; start a rank for each");
    *found = self.seats[job->local_rank % self.count].target;
    const int sharers =
        found->shares_host_memory ? job->local_count : DIV_UP(job->local_count, self.count);
    found->memory_free /= (uint64_t)sharers;
    if (options->memory)
        found->memory_free = MIN(found->memory_free, options->memory);
    return STOKER_OK;
}

/* Rank 0 takes the last layers, so that no logits travel. */
static stoker_status plan_ranks(seating *self, engine_plan *plan, stoker_error *error) {
    const plan_request *request = self->request;
    const stoker_model_options *options = request->options;
    for (int rank = 0; rank < options->ranks->count; rank++) {
        device found;
        TRY(rank
                ? remote_open(options->ranks, rank, request->model, options->context, &found, error)
                : spread_rank_device(request, &found, error));
        TRY(add_seat(self, &found, error));
    }
    if (options->shares)
        TRY(read_shares(self, options->shares, error));
    if (self->seats[0].share == 0)
        return FAIL(error, STOKER_INVALID, "rank 0 needs a share, since it makes the logits");
    move_seat(self, 0, self->count - 1);
    return plan_seating(self, "a range of layers for each rank", plan, error);
}

/* ---- The choice between all these ---- */

/* Seats the device that would be chosen for the whole model, or the GPUs that it would take. */
static stoker_status seat_automatic(seating *self, engine_plan *plan, stoker_error *error) {
    TRY(plan_placement(self->request, plan, error));
    if (plan->target.backend != &joint_backend)
        return add_seat(self, &plan->target, error);
    plan_free(plan);
    return seat_gpus(self, error);
}

stoker_status plan_spread(const plan_request *request, engine_plan *plan, stoker_error *error) {
    const stoker_model_options *options = request->options;
    seating self = empty_seating(request);
    if (options->ranks)
        return plan_ranks(&self, plan, error);
    const bool divides =
        options->shares || self.expert_layers ||
        (options->device_layers > 0 && options->device_layers <= request->model->layer_count);
    if (options->prefill_device)
        TRY(find_named(request, slice_of(options->prefill_device), &self.prefill, error));
    else if (!divides && (is_automatic(options) || !strpbrk(options->device, SEPARATORS)))
        return plan_placement(request, plan, error);

    if (!is_automatic(options))
        TRY(seat_list(&self, options->device, error));
    else
        TRY(divides ? seat_gpus(&self, error) : seat_automatic(&self, plan, error));
    if (self.count > 0)
        return plan_seats(&self, plan, error);
    report(&options->observer, STOKER_LOG_WARNING, "there is no GPU, so the CPU takes every layer");
    TRY(seat_list(&self, "cpu", error));
    return plan_seating(&self, "the only device", plan, error);
}
