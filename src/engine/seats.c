#include "engine/seats.h"

#include <stdio.h>
#include <stdlib.h>

/* A layout, with what the start-up lines say about it. */
typedef struct seated_layout {
    joint_layout joint; /* first, since it is the device's context */
    int *seat_of_member;
    int ends[MAX_SEATS]; /* each seat's layers end here */
    int seat_count, expert_layers;
} seated_layout;

static int layer_of(const graph *model, int output_start, int index) {
    return index >= output_start ? model->layer_count : model->nodes.items[index].layer;
}

static bool leaves_for_host(const seating *self, const node *each) {
    return each->kind == OP_EXPERTS && each->layer < self->expert_layers;
}

/* ---- Layers to seats ---- */

static void weigh_layers(const seating *self, double *weights) {
    const graph *model = self->request->model;
    const int output_start = graph_output_start(model);
    for (int layer = 0; layer <= model->layer_count; layer++)
        weights[layer] = 1;
    for (int i = 0; !self->counts_layers && i < (int)model->nodes.count; i++) {
        const node *each = &model->nodes.items[i];
        const matrix *matrices[MAX_NODE_MATRICES];
        for (int j = leaves_for_host(self, each) ? 0 : node_matrices(each, matrices); j--;)
            weights[layer_of(model, output_start, i)] += (double)matrices[j]->count *
                                                         matrices[j]->rows *
                                                         (double)matrices[j]->source->row_bytes;
    }
}

/* Every seat with a share gets a layer. Counted layers fall as they do in llama.cpp. */
static stoker_status divide_layers(const seating *self, const double *weights, int *ends,
                                   stoker_error *error) {
    const int layers = self->request->model->layer_count + 1;
    const int first_seat = self->host_layers != BY_SHARE;
    int next = ends[0] = first_seat ? self->host_layers : 0, waiting = 0;
    double shares = 0, total = 0, shares_before = 0, weight_before = 0;
    for (int i = first_seat; i < self->count; i++) {
        shares += self->seats[i].share;
        waiting += self->seats[i].share > 0;
    }
    if (waiting == 0)
        return FAIL(error, STOKER_INVALID, "the shares leave the layers no device");
    if (waiting > layers - next)
        return FAIL(error, STOKER_INVALID,
                    "%d devices cannot share %d layer%s, the output included", waiting,
                    layers - next, layers - next == 1 ? "" : "s");
    for (int layer = next; layer < layers; layer++)
        total += weights[layer];
    for (int i = first_seat; i < self->count; ends[i++] = next) {
        if (self->seats[i].share == 0)
            continue;
        shares_before += self->seats[i].share;
        waiting--;
        do
            weight_before += weights[next++];
        while (next < layers - waiting &&
               (!waiting || weight_before + (self->counts_layers ? 0 : weights[next] / 2) <
                                total * shares_before / shares));
    }
    return STOKER_OK;
}

/* ---- Seats to parts ---- */

/* A back end that cannot run a graph in stages gets a part for each. Returns how many there are. */
static int number_parts(const seating *self, seated_layout *layout, int *part_of_node) {
    const graph *model = self->request->model;
    const int output_start = graph_output_start(model);
    int latest[MAX_SEATS], parts = 0;
    memset(latest, -1, sizeof latest);
    for (int i = 0, before = -1; i < (int)model->nodes.count; i++) {
        int own = 0;
        while (!leaves_for_host(self, &model->nodes.items[i]) &&
               layout->ends[own] <= layer_of(model, output_start, i))
            own++;
        if (latest[own] < 0 || (own != before && !self->seats[own].target.backend->runs_stages)) {
            layout->seat_of_member[parts] = own;
            latest[own] = parts++;
        }
        part_of_node[i] = latest[own];
        before = own;
    }
    return parts;
}

static bool is_openvino(const device *target) {
    return strcmp(target->backend->name, "openvino") == 0;
}

static void add_members(const seating *self, seated_layout *layout) {
    joint_layout *joint = &layout->joint;
    bool has_openvino = false;
    for (int i = 0; i < joint->member_count; i++) {
        joint_member *member = &joint->members[i];
        const bool is_part = member != joint->prefill;
        member->target = is_part ? self->seats[layout->seat_of_member[i]].target : self->prefill;
        member->model = is_part ? joint->cut.parts[i].model : self->request->model;
        member->options = plan_device_options(self->request, &member->target);
        member->options.model_fingerprint =
            part_fingerprint(self->request->fingerprint, member->model);
        for (int j = 0; is_part && j < i; j++)
            if (layout->seat_of_member[j] == layout->seat_of_member[i])
                member->options.observer = NULL; /* the seat has said it all */
        has_openvino |= is_openvino(&member->target);
    }
    /* The int4 forms are OpenVINO's own, and the others keep the file's weights. */
    for (int i = 0; has_openvino && i < joint->member_count; i++)
        if (!is_openvino(&joint->members[i].target))
            joint->members[i].options.requantize = NULL;
}

static stoker_status lay_out(const seating *self, seated_layout *layout, stoker_error *error) {
    const graph *model = self->request->model;
    joint_layout *joint = &layout->joint;
    double *weights = ARENA_NEW(&joint->memory, double, model->layer_count + 1);
    int *part_of_node = ARENA_NEW(&joint->memory, int, model->nodes.count);
    layout->seat_of_member = ARENA_NEW(&joint->memory, int, model->nodes.count + 1);
    if (joint->memory.failed)
        return FAIL_MEMORY(error);
    layout->seat_count = self->count;
    weigh_layers(self, weights);
    TRY(divide_layers(self, weights, layout->ends, error));
    const int parts = number_parts(self, layout, part_of_node);
    for (size_t i = 0; i < model->nodes.count; i++)
        if (leaves_for_host(self, &model->nodes.items[i]))
            layout->expert_layers = model->nodes.items[i].layer + 1;
    TRY(graph_cut_make(&joint->cut, model, part_of_node, error));
    joint->member_count = parts + (self->prefill.backend != NULL);
    if (!(joint->members = ARENA_NEW(&joint->memory, joint_member, joint->member_count)))
        return FAIL_MEMORY(error);
    joint->prefill = self->prefill.backend ? &joint->members[parts] : NULL;
    layout->seat_of_member[parts] = self->count;
    add_members(self, layout);
    return STOKER_OK;
}

static const joint_member *first_member(const seated_layout *layout, int seat_index) {
    for (int i = 0; i < layout->joint.member_count; i++)
        if (layout->seat_of_member[i] == seat_index)
            return &layout->joint.members[i];
    return NULL;
}

/* Its kind is that of the slowest member, which paces the first prompt. */
static void describe(seated_layout *layout, device *joined) {
    *joined = (device){.backend = &joint_backend, .kind = DEVICE_DISCRETE_GPU, .context = layout};
    for (int i = 0; i < layout->seat_count; i++) {
        const joint_member *member = first_member(layout, i);
        if (!member)
            continue;
        const device *own = &member->target;
        joint_list_add(joined->name, sizeof joined->name, ",", own->name);
        if (!strstr(joined->description, own->description))
            joint_list_add(joined->description, sizeof joined->description, " + ",
                           own->description);
        if (own->kind == DEVICE_SOFTWARE ||
            (own->kind == DEVICE_CPU && joined->kind != DEVICE_SOFTWARE))
            joined->kind = own->kind;
    }
}

stoker_status seating_join(const seating *self, device *joined, stoker_error *error) {
    seated_layout *layout = calloc(1, sizeof *layout);
    if (!layout)
        return FAIL_MEMORY(error);
    const stoker_status status = lay_out(self, layout, error);
    if (status == STOKER_OK && layout->joint.member_count > 1) {
        describe(layout, joined);
        return STOKER_OK;
    }
    if (status == STOKER_OK)
        *joined = layout->joint.members[0].target;
    joint_layout_free(&layout->joint);
    free(layout);
    return status;
}

void seating_release(device *joined) {
    if (joined->backend != &joint_backend)
        return;
    joint_layout_free(joined->context);
    free(joined->context);
    *joined = (device){0};
}

/* ---- The start-up lines ---- */

static void write_range(buffer *out, const char *what, int first, int end) {
    if (first >= end)
        return;
    buffer_printf(out, "%s%s%s %d", out->size ? " and " : "", what, end - first > 1 ? "s" : "",
                  first);
    if (end - first > 1)
        buffer_printf(out, "-%d", end - 1);
}

static void write_task(const seated_layout *layout, int layers, int seat_index, buffer *out) {
    if (seat_index == layout->seat_count) {
        buffer_append_string(out, "the prompts, with a second copy of the weights and the cache");
        return;
    }
    const int first = seat_index ? layout->ends[seat_index - 1] : 0, end = layout->ends[seat_index];
    write_range(out, "layer", first, MIN(end, layers));
    if (seat_index == 0)
        write_range(out, "the experts of layer", end, layout->expert_layers);
    if (end > layers)
        buffer_printf(out, "%sthe output", out->size ? " and " : "");
}

void seating_report(const engine_plan *plan) {
    const seated_layout *layout = plan->target.context;
    for (int i = 0; i <= layout->seat_count; i++) {
        const joint_member *first = first_member(layout, i);
        if (!first)
            continue;
        backend_footprint costs = {.commits_lazily = true};
        for (int j = 0; j < layout->joint.member_count; j++)
            if (layout->seat_of_member[j] == i)
                footprint_add(&costs, &layout->joint.members[j].footprint);
        buffer task = {0};
        write_task(layout, plan->model->layer_count, i, &task);
        report(plan->options.observer, STOKER_LOG_INFO,
               "  %s: %.*s; weights %s, scratch %s, cache %s%s", first->target.name,
               SLICE_ARGS(buffer_slice(&task)), size_text_of(costs.weights).text,
               size_text_of(costs.scratch).text, costs.commits_lazily ? "up to " : "",
               size_text_of(plan_cache_bytes(plan, &costs)).text);
        buffer_free(&task);
    }
}
