#include "api/drafting.h"

#include "engine/draft_model.h"
#include "families/family.h"

/* ---- A draft model ---- */

/* Sizes of one family differ in padding and in a few special tokens, which only costs guesses. */
static stoker_status check_vocabulary(const model_file *model, const model_file *draft,
                                      stoker_error *error) {
    const meta_entry *ours = meta_find(model, "tokenizer.ggml.tokens");
    const meta_entry *theirs = meta_find(draft, "tokenizer.ggml.tokens");
    if (!ours || !theirs)
        return FAIL(error, STOKER_INVALID, "a vocabulary is missing");
    size_t same = 0;
    for (size_t i = 0; i < MIN(ours->count, theirs->count); i++) {
        slice a, b;
        same += meta_string_at(ours, i, &a) && meta_string_at(theirs, i, &b) && slice_equal(a, b);
    }
    if (same < ours->count - ours->count / 20)
        return FAIL(error, STOKER_INVALID,
                    "its vocabulary is another: only %zu of the model's %zu tokens are the same",
                    same, ours->count);
    return STOKER_OK;
}

static stoker_status plan_draft(drafting *self, const stoker_model_options *options,
                                const device *target, stoker_error *error) {
    return draft_model_plan(&(plan_request){self->network, options}, target, &self->plan, error);
}

/* The model's device is not known yet, and the CPU stands in for it. */
static stoker_status open_draft(drafting *self, const model_file *file, plan_request *request,
                                stoker_error *error) {
    const stoker_model_options *options = request->options;
    const backend_options probing = plan_backend_options(request);
    device target;
    TRY(model_file_open(options->draft_model, &self->file, error));
    TRY(check_vocabulary(file, self->file, error));
    TRY(family_build_graph(self->file, MAX(options->context, 0), &self->network, error));
    TRY(device_find(options->draft_device ? options->draft_device : "cpu", &probing, &target,
                    error));
    TRY(plan_draft(self, options, &target, error));
    request->reserved = self->plan.options.memory;
    return STOKER_OK;
}

static stoker_status blame_draft(stoker_status status, stoker_error *error) {
    if (status != STOKER_OK)
        error_prefix(error, "the draft model");
    return status;
}

stoker_status drafting_open(drafting *self, const model_file *file, plan_request *request,
                            stoker_error *error) {
    const bool wanted = request->options->draft_model && !request->options->no_drafts;
    return wanted ? blame_draft(open_draft(self, file, request, error), error) : STOKER_OK;
}

/* ---- The file's own block ---- */

static stoker_status plan_block(drafting *self, const model_file *file, plan_request request,
                                engine_plan *plan, stoker_error *error) {
    if (plan->target.context)
        return FAIL(error, STOKER_UNSUPPORTED, "the model is on several devices");
    if (plan->target.kind == DEVICE_NPU)
        return FAIL(error, STOKER_UNSUPPORTED,
                    "an NPU runs drafts one by one, which gains nothing");
    TRY(family_build_predicting(file, MAX(request.options->context, 0), &self->sending_model,
                                &self->network, error));
    self->predictor = (predictor_setup){plan->target, self->network};
    const device both = predicting_device(&self->predictor);
    request.model = self->sending_model;
    engine_plan larger;
    TRY(plan_for_device(&request, &both, &larger, error));
    if (larger.pages_weights ||
        larger.options.limits.context < plan->options.limits.context / 4 * 3)
        return FAIL(error, STOKER_NO_MEMORY, "memory is short");
    memcpy(larger.reason, plan->reason, sizeof larger.reason);
    *plan = larger;
    return STOKER_OK;
}

/* ---- Either ---- */

stoker_status drafting_join(drafting *self, const model_file *file, const plan_request *request,
                            engine_plan *plan, stoker_error *error) {
    if (!self->file) {
        if (plan->drafts && family_has_predictor(file))
            self->unused_block.status = plan_block(self, file, *request, plan, &self->unused_block);
        return STOKER_OK;
    }
    plan->draft = &self->plan;
    if (request->options->draft_device || plan->target.context)
        return STOKER_OK;
    return blame_draft(plan_draft(self, request->options, &plan->target, error), error);
}

void drafting_report(const drafting *self, const engine_plan *plan) {
    const stoker_observer *observer = plan->options.observer;
    if (plan->draft)
        report(observer, STOKER_LOG_INFO,
               "drafts: from earlier text and from %s, on %s, for contexts up to %d tokens; it "
               "takes %s",
               self->file->path, self->plan.target.name, self->plan.options.limits.context,
               size_text_of(self->plan.options.memory).text);
    else if (device_predicts(&plan->target))
        report(observer, STOKER_LOG_INFO,
               "drafts: from earlier text and from the model's prediction block");
    else if (self->unused_block.status != STOKER_OK)
        report(observer, STOKER_LOG_WARNING, "the model's prediction block makes no drafts: %s",
               self->unused_block.message);
}

void drafting_free(drafting *self) {
    graph_free(self->sending_model);
    graph_free(self->network);
    model_file_free(self->file);
}
