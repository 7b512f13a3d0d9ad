#include "backend/vulkan/tuning.h"

#include "backend/vulkan/trials.h"
#include "base/file.h"
#include "base/thread.h"

#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum { CHOICE_VERSION = 1, MAX_HEAD_SUBJECTS = 4, MAX_SUBJECTS = TYPE_LIMIT + MAX_HEAD_SUBJECTS };

/* An earlier candidate keeps its place unless a later one is faster by more than noise. */
static const double clear_lead = 1.05;

typedef struct tuner {
    gpu_session *session;
    const vulkan_settings *settings;
    const stoker_observer *observer;
    /* What the model needs: its weight types from the most used down, then its heads. */
    trial_subject subjects[MAX_SUBJECTS];
    int subject_count, rejected;
    kernel_choice choice;
} tuner;

static void list_types(tuner *self, const graph *model) {
    double weights[TYPE_LIMIT] = {0};
    for (const node *each = model->nodes.items; each < model->nodes.items + model->nodes.count;
         each++) {
        const matrix *matrices[MAX_NODE_MATRICES];
        for (int i = each->kind == OP_EMBED ? 0 : node_matrices(each, matrices); i--;)
            weights[matrices[i]->source->type] +=
                (double)matrices[i]->rows * matrices[i]->columns * matrices[i]->count;
    }
    for (;;) {
        tensor_type most = 0;
        for (tensor_type type = 0; type < TYPE_LIMIT; type++)
            most = weights[type] > weights[most] ? type : most;
        if (weights[most] == 0)
            return;
        self->subjects[self->subject_count++].type = most;
        weights[most] = 0;
    }
}

static void list_heads(tuner *self, const graph *model) {
    const int first = self->subject_count;
    for (const node *each = model->nodes.items; each < model->nodes.items + model->nodes.count;
         each++) {
        if (each->kind != OP_ATTENTION)
            continue;
        const kv_cache *cache = &model->caches.items[each->attention.cache];
        const trial_subject heads = {0, cache->key_size, cache->value_size,
                                     MIN(each->attention.heads / cache->kv_heads, 16),
                                     cache->latent};
        int known = first;
        while (known < self->subject_count &&
               memcmp(&self->subjects[known], &heads, sizeof heads) != 0)
            known++;
        if (known == self->subject_count && known < first + MAX_HEAD_SUBJECTS)
            self->subjects[self->subject_count++] = heads;
    }
}

static bool concerns(const trial_subject *subject, kernel_role role) {
    if (subject->head_size || role >= ROLE_PROMPT_ATTENTION)
        return subject->head_size && role >= ROLE_PROMPT_ATTENTION;
    return role == ROLE_MATVEC ||
           (role == ROLE_MATMUL) == (type_traits_of(subject->type)->unpack != NULL);
}

/* Until its turn comes, the reply's tiling follows the prompt's. */
static kernel_choice choice_with(const tuner *self, kernel_role role, const tiling *form) {
    kernel_choice changed = self->choice;
    changed.roles[role] = *form;
    tiling replies[MAX_CANDIDATES];
    if (role == ROLE_PROMPT_ATTENTION)
        changed.roles[ROLE_REPLY_ATTENTION] =
            list_candidates(&self->session->hardware.info, self->settings, &changed,
                            ROLE_REPLY_ATTENTION, replies)
                ? replies[0]
                : *form;
    return changed;
}

static void report_candidate(const tuner *self, kernel_role role, const tiling *form,
                             const char *outcome, double rate) {
    buffer name = {0};
    tiling_describe(form, &name);
    report(self->observer, STOKER_LOG_DEBUG,
           "%s kernel %s, %d subgroups of %d, tiles %dx%d: %s, %.0f G/s", role_name(role),
           buffer_slice(&name).data, form->subgroups, form->subgroup, form->row_tiles,
           form->token_tiles, outcome, rate / 1e9);
    buffer_free(&name);
}

/* Sets `*right` if every trial of the role but the timed one passes. */
static stoker_status check_subjects(tuner *self, const kernel_choice *choice, kernel_role role,
                                    const trial_subject *timed, bool *right, stoker_error *error) {
    *right = true;
    for (const trial_subject *each = self->subjects;
         *right && each < self->subjects + self->subject_count; each++) {
        if (each == timed || !concerns(each, role))
            continue;
        kernel_trial *trial;
        TRY(kernel_trial_create(self->session, each, false, &trial, error));
        kernel_trial_foresee(trial, choice, role);
        const stoker_status status = kernel_trial_check(trial, choice, role, right, error);
        kernel_trial_free(trial);
        TRY(status);
    }
    return STOKER_OK;
}

/* A candidate that is wrong gets a rate of 0. */
static stoker_status time_candidates(tuner *self, kernel_role role, const trial_subject *subject,
                                     const tiling *candidates, int count, double *rates,
                                     stoker_error *error) {
    kernel_trial *trial;
    TRY(kernel_trial_create(self->session, subject, true, &trial, error));
    for (int i = 0; i < count; i++) {
        const kernel_choice tried = choice_with(self, role, &candidates[i]);
        kernel_trial_foresee(trial, &tried, role);
    }
    stoker_status status = STOKER_OK;
    for (int i = 0; i < count && status == STOKER_OK; i++) {
        const kernel_choice tried = choice_with(self, role, &candidates[i]);
        bool right = false;
        rates[i] = 0;
        status = kernel_trial_check(trial, &tried, role, &right, error);
        if (status == STOKER_OK && right)
            status = kernel_trial_time(trial, role, &rates[i], error);
        self->rejected += !right;
        report_candidate(self, role, &candidates[i], right ? "right" : "wrong", rates[i]);
    }
    kernel_trial_free(trial);
    return status;
}

static void note_rate(kernel_choice *choice, kernel_role role, double rate) {
    const int giga = (int)CLAMP(rate / 1e9, 1, 1e9);
    if (role == ROLE_MATVEC)
        choice->gigabytes = giga;
    else if (role <= ROLE_FLOAT_MATMUL)
        choice->gflops = MAX(choice->gflops, giga);
}

static stoker_status tune_role(tuner *self, kernel_role role, stoker_error *error) {
    const trial_subject *subject = self->subjects;
    while (subject < self->subjects + self->subject_count && !concerns(subject, role))
        subject++;
    if (subject == self->subjects + self->subject_count)
        return STOKER_OK;
    tiling candidates[MAX_CANDIDATES];
    double rates[MAX_CANDIDATES];
    const int count = list_candidates(&self->session->hardware.info, self->settings, &self->choice,
                                      role, candidates);
    TRY(time_candidates(self, role, subject, candidates, count, rates, error));
    for (;;) {
        int best = 0;
        for (int i = 1; i < count; i++)
            best = rates[i] > clear_lead * rates[best] ? i : best;
        if (count == 0 || rates[best] == 0)
            return FAIL(error, STOKER_DEVICE,
                        "no %s kernel gives right results on %s with %s; try a newer driver",
                        role_name(role), self->session->hardware.info.properties.deviceName,
                        self->session->hardware.info.driver);
        const kernel_choice tried = choice_with(self, role, &candidates[best]);
        bool right;
        TRY(check_subjects(self, &tried, role, subject, &right, error));
        if (right) {
            self->choice = tried;
            note_rate(&self->choice, role, rates[best]);
            return STOKER_OK;
        }
        report_candidate(self, role, &candidates[best], "wrong for another type or head",
                         rates[best]);
        self->rejected++;
        rates[best] = 0;
    }
}

/* The likeliest candidates, and the speeds of a small GPU. */
static stoker_status guess(tuner *self, stoker_error *error) {
    const gpu_info *info = &self->session->hardware.info;
    self->choice = (kernel_choice){
        .cores = info->kind == DEVICE_DISCRETE_GPU ? 32 : 4, .gflops = 100, .gigabytes = 50};
    for (kernel_role role = 0; role < ROLE_COUNT; role++) {
        tiling candidates[MAX_CANDIDATES];
        if (list_candidates(info, self->settings, &self->choice, role, candidates) == 0)
            return FAIL(error, STOKER_UNSUPPORTED, "%s has no %s kernel with these options",
                        info->properties.deviceName, role_name(role));
        self->choice.roles[role] = candidates[0];
    }
    return STOKER_OK;
}

static const char *choice_path(const tuner *self) {
    const vulkan_settings *limits = self->settings;
    const int asked[] = {CHOICE_VERSION, limits->tier,   limits->tile.m,
                         limits->tile.n, limits->tile.k, limits->subgroup};
    const uint64_t key = XXH3_64bits_withSeed(self->subjects, sizeof self->subjects,
                                              XXH3_64bits(asked, sizeof asked));
    return self->session->cache_stem
               ? arena_printf(&self->session->memory, "%s-%016llx.kernels",
                              self->session->cache_stem, (unsigned long long)key)
               : NULL;
}

static bool recall(tuner *self, const char *path) {
    buffer text = {0};
    kernel_choice stored;
    const bool found = path && file_read(path, &text, NULL) == STOKER_OK &&
                       choice_read(buffer_slice(&text).data, &stored) &&
                       choice_check(&stored, &self->session->hardware.info, NULL) == STOKER_OK;
    buffer_free(&text);
    if (found)
        self->choice = stored;
    return found;
}

static stoker_status tune(tuner *self, const char *path, buffer *how, stoker_error *error) {
    const double start = clock_seconds();
    if (self->session->hardware.info.kind != DEVICE_SOFTWARE)
        TRY(count_cores(self->session, &self->choice, error));
    for (kernel_role role = 0; role < ROLE_COUNT; role++) {
        if (!report_progress(self->observer, "choosing kernels", role, ROLE_COUNT))
            return FAIL(error, STOKER_CANCELLED, "loading was cancelled");
        TRY(tune_role(self, role, error));
    }
    report_progress(self->observer, "choosing kernels", ROLE_COUNT, ROLE_COUNT);
    buffer_printf(how, "checked and timed in %.1f s", clock_seconds() - start);
    if (self->rejected)
        buffer_printf(how, ", %d rejected for wrong results", self->rejected);
    buffer text = {0};
    stoker_error unsaved;
    choice_write(&self->choice, &text);
    if (path && !text.failed &&
        file_write(path, FILE_REPLACE | FILE_PRIVATE, buffer_slice(&text), &unsaved) != STOKER_OK)
        report(self->observer, STOKER_LOG_WARNING, "the choice of kernels was not kept: %s",
               unsaved.message);
    buffer_free(&text);
    return STOKER_OK;
}

/* Shapes that the user sets are checked like any other. */
static stoker_status apply_options(tuner *self, buffer *how, stoker_error *error) {
    const kernel_choice before = self->choice;
    settings_apply(self->settings, &self->choice);
    if (memcmp(&before, &self->choice, sizeof before) == 0)
        return STOKER_OK;
    buffer_append_string(how, ", then changed by options");
    TRY(choice_check(&self->choice, &self->session->hardware.info, error));
    for (kernel_role role = 0; self->settings->tune && role < ROLE_COUNT; role++) {
        bool right;
        TRY(check_subjects(self, &self->choice, role, NULL, &right, error));
        if (!right)
            return FAIL(error, STOKER_INVALID,
                        "with these options the %s kernel gives wrong results", role_name(role));
    }
    return STOKER_OK;
}

stoker_status choose_kernels(gpu_session *session, const graph *model,
                             const vulkan_settings *settings, const stoker_observer *observer,
                             kernel_choice *choice, stoker_error *error) {
    tuner self = {session, settings, observer};
    list_types(&self, model);
    list_heads(&self, model);
    TRY(guess(&self, error));
    const char *path = choice_path(&self);
    buffer how = {0}, what = {0};
    stoker_status status = STOKER_OK;
    if (!settings->tune)
        buffer_append_string(&how, "not checked");
    else if (recall(&self, path))
        buffer_append_string(&how, "checked and timed earlier");
    else
        status = tune(&self, path, &how, error);
    if (status == STOKER_OK)
        status = apply_options(&self, &how, error);
    if (status == STOKER_OK) {
        *choice = self.choice;
        choice_describe(choice, &what);
        report(observer, STOKER_LOG_INFO, "kernels: %s (%s)", buffer_slice(&what).data,
               buffer_slice(&how).data);
    }
    buffer_free(&how);
    buffer_free(&what);
    return status;
}
