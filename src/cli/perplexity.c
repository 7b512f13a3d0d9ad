/* `stoker perplexity`, by llama-perplexity's method and with its figures: the text is cut into
 * chunks of one context, each runs from an empty cache, and its second half is scored. */
#include "base/console.h"
#include "cli/cli.h"
#include "cli/logits_file.h"
#include "cli/tally.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEFAULT_CONTEXT = 512 };

typedef struct perplexity_settings {
    const char *file, *base_path;
    int chunks;
    bool divergence;
} perplexity_settings;

#define AT(field) offsetof(perplexity_settings, field)

static const option perplexity_options[] = {
    {"-f --file", "PATH", "The text, or - for standard input; -c sets the chunks' length (512)",
     OPTION_STRING, AT(file)},
    {"--chunks", "N", "Most chunks to score; -1 for all", OPTION_INT, AT(chunks), -1, INT_MAX,
     "-1"},
    {"--save-all-logits --kl-divergence-base", "PATH",
     "Write every prediction to this new file, in llama-perplexity's format", OPTION_STRING,
     AT(base_path)},
    {"--kl-divergence", NULL, "Read that file instead, and compare with it; it holds the text",
     OPTION_FLAG, AT(divergence)},
    {"--no-warmup", NULL, NULL, OPTION_IGNORED},
    {0},
};

typedef struct scoring {
    text_chunks chunks;
    const int32_t *chunk; /* the one in progress */
    tally surprise;       /* negative log probabilities of the text's own tokens */

    file_writer *writer;
    logits_record *record;
    bool write_failed;

    file_map base;
    const uint8_t *next_record;
    tally base_surprise, surprise_gain, divergence, squared_change, same_top;
    float *divergences;
} scoring;

/* ---- One prediction ---- */

static void compare(scoring *self, const float *logits, int best, float log_total, int32_t actual) {
    const logits_record *base = (const logits_record *)self->next_record;
    self->next_record += logits_record_size(self->chunks.vocabulary);
    double divergence = 0;
    int base_best = 0;
    for (int i = 0; i < self->chunks.vocabulary; i++) {
        const float expected = base->lowest + base->step * base->levels[i];
        if (expected > -LOGIT_RANGE)
            divergence += expf(expected) * (expected - (logits[i] - log_total));
        if (base->levels[i] > base->levels[base_best])
            base_best = i;
    }
    const double theirs = base->lowest + base->step * base->levels[actual];
    const double ours = logits[actual] - log_total;
    self->divergences[self->divergence.count] = (float)divergence;
    tally_add(&self->divergence, divergence);
    tally_add(&self->base_surprise, -theirs);
    tally_add(&self->surprise_gain, theirs - ours);
    tally_add(&self->squared_change, pow(exp(ours) - exp(theirs), 2));
    tally_add(&self->same_top, best == base_best);
}

static bool score(void *user, size_t index, const float *logits) {
    scoring *self = user;
    const int vocabulary = self->chunks.vocabulary;
    int best = 0;
    for (int i = 1; i < vocabulary; i++)
        if (logits[i] > logits[best])
            best = i;
    double total = 0;
    for (int i = 0; i < vocabulary; i++)
        total += expf(logits[i] - logits[best]);
    const double log_total = logits[best] + log(total);
    const int32_t actual = self->chunk[index + 1];
    tally_add(&self->surprise, log_total - logits[actual]);
    if (self->next_record)
        compare(self, logits, best, (float)log_total, actual);
    if (!self->writer)
        return true;
    logits_record_fill(self->record, logits, vocabulary, logits[best], (float)log_total);
    self->write_failed =
        !file_writer_append(self->writer, self->record, logits_record_size(vocabulary));
    return !self->write_failed && !console_take_interrupt();
}

/* ---- The figures ---- */

static int compare_floats(const void *a, const void *b) {
    const float *first = a, *second = b;
    return (*first > *second) - (*first < *second);
}

static void print_exponential(const char *name, const tally *logs) {
    printf("%-30s: %10.6f ± %10.6f\n", name, exp(logs->mean), exp(logs->mean) * tally_error(logs));
}

static void print_comparison(scoring *self) {
    static const struct {
        const char *name;
        double share;
    } ranks[] = {{"Maximum", 1}, {"99.9%", 0.999}, {"99.0%", 0.99}, {"95.0%", 0.95},
                 {"90.0%", 0.9}, {"Median", 0.5},  {"Minimum", 0}};
    puts("====== Perplexity statistics ======");
    print_exponential("Mean PPL(Q)", &self->surprise);
    print_exponential("Mean PPL(base)", &self->base_surprise);
    printf("%-30s: %10.6f ± %10.6f\n", "Mean ln(PPL(Q)/PPL(base))", self->surprise_gain.mean,
           tally_error(&self->surprise_gain));
    print_exponential("Mean PPL(Q)/PPL(base)", &self->surprise_gain);

    printf("\n====== KL divergence statistics ======\nMean    KLD: %10.6f ± %10.6f\n",
           self->divergence.mean, tally_error(&self->divergence));
    const float *sorted = self->divergences;
    const size_t last = self->divergence.count - 1;
    qsort(self->divergences, last + 1, sizeof(float), compare_floats);
    for (size_t i = 0; i < COUNT_OF(ranks); i++) {
        const double place = ranks[i].share * (double)last;
        const size_t below = (size_t)place;
        printf("%-7s KLD: %10.6f\n", ranks[i].name,
               sorted[below] +
                   (place - (double)below) * (sorted[MIN(below + 1, last)] - sorted[below]));
    }

    const double change = sqrt(self->squared_change.mean);
    printf("\n====== Token probability statistics ======\nRMS Δp    : %6.3f ± %5.3f %%\n",
           100 * change, change > 0 ? 50 * tally_error(&self->squared_change) / change : 0);
    printf("Same top p: %6.3f ± %5.3f %%\n", 100 * self->same_top.mean,
           100 * tally_error(&self->same_top));
}

/* ---- The text ---- */

static stoker_status chunk_text(invocation *call, const stoker_model *model, slice text,
                                text_chunks *chunks, stoker_error *error) {
    const stoker_model_info *info = stoker_model_get_info(model);
    int32_t *tokens;
    size_t count;
    TRY(stoker_tokenize(model, text, STOKER_ADD_SPECIAL, &tokens, &count, error));
    *chunks = (text_chunks){
        info->context, info->vocabulary, (int32_t)MIN(count / (size_t)info->context, INT32_MAX),
        count ? arena_copy(&call->memory, tokens, count * sizeof *tokens) : NULL};
    stoker_free(tokens);
    if (chunks->count == 0)
        return FAIL(error, STOKER_INVALID, "the text has %zu tokens, and one chunk needs %d (-c)",
                    count, info->context);
    for (size_t i = 0; chunks->tokens && i < count; i++)
        if (chunks->tokens[i] >= info->vocabulary)
            return FAIL(error, STOKER_INVALID, "the text has token %d, but the model predicts %d",
                        chunks->tokens[i], info->vocabulary);
    return chunks->tokens ? STOKER_OK : FAIL_MEMORY(error);
}

/* The token that the model wants at the start of every text, or -1. */
static stoker_status opening_token(const stoker_model *model, int32_t *token, stoker_error *error) {
    int32_t *tokens;
    size_t count;
    TRY(stoker_tokenize(model, SLICE(""), STOKER_ADD_SPECIAL, &tokens, &count, error));
    *token = count && tokens[0] == stoker_model_get_info(model)->bos ? tokens[0] : -1;
    stoker_free(tokens);
    return STOKER_OK;
}

static stoker_status score_chunks(invocation *call, stoker_model *model, scoring *self,
                                  stoker_error *error) {
    const text_chunks *chunks = &self->chunks;
    const size_t context = (size_t)chunks->context;
    int32_t opening;
    TRY(opening_token(model, &opening, error));
    int32_t *input = ARENA_NEW(&call->memory, int32_t, context);
    self->record = arena_alloc(&call->memory, 1, logits_record_size(chunks->vocabulary));
    self->divergences = ARENA_NEW(&call->memory, float,
                                  (size_t)chunks->count *(size_t)scored_count(chunks->context));
    if (call->memory.failed)
        return FAIL_MEMORY(error);
    if (self->writer)
        logits_file_write_header(self->writer, chunks);
    for (int i = 0; i < chunks->count; i++) {
        self->chunk = chunks->tokens + (size_t)i * context;
        memcpy(input, self->chunk, context * sizeof *input);
        if (opening >= 0)
            input[0] = opening;
        TRY(stoker_evaluate(model, input, context - 1, (size_t)first_scored(chunks->context), score,
                            self, error));
        printf("[%d]%.4f,", i + 1, exp(self->surprise.mean));
        fflush(stdout);
    }
    putchar('\n');
    return STOKER_OK;
}

static stoker_status measure(invocation *call, stoker_model *model, slice text, scoring *self,
                             stoker_error *error) {
    const perplexity_settings *own = call->own;
    const int vocabulary = stoker_model_get_info(model)->vocabulary;
    if (!own->divergence)
        TRY(chunk_text(call, model, text, &self->chunks, error));
    if (self->chunks.vocabulary != vocabulary)
        return FAIL(error, STOKER_INVALID, "%s is for a vocabulary of %d, and this model has %d",
                    own->base_path, self->chunks.vocabulary, vocabulary);
    if (own->chunks > 0)
        self->chunks.count = MIN(self->chunks.count, own->chunks);
    report(&call->model.observer, STOKER_LOG_INFO, "scoring %d chunks of %d tokens",
           self->chunks.count, self->chunks.context);
    stoker_status status = score_chunks(call, model, self, error);
    /* After a failed write, it is the commit that says why. */
    if (self->writer && (status == STOKER_OK || self->write_failed)) {
        status = file_writer_commit(self->writer, error);
        self->writer = NULL;
    }
    TRY(status);
    const double perplexity = exp(self->surprise.mean);
    if (own->divergence)
        print_comparison(self);
    else
        printf("Final estimate: PPL = %.4f +/- %.5f\n", perplexity,
               perplexity * tally_error(&self->surprise));
    return STOKER_OK;
}

/* Before the model loads, so that a wrong path costs no wait. */
static stoker_status open_files(invocation *call, buffer *text, scoring *self,
                                stoker_error *error) {
    const perplexity_settings *own = call->own;
    if (own->divergence) {
        TRY(file_map_open(own->base_path, &self->base, error));
        TRY(logits_file_read(own->base_path, &self->base, &self->chunks, &self->next_record,
                             error));
        call->model.context = self->chunks.context;
        return STOKER_OK;
    }
    if (!call->model.context)
        call->model.context = DEFAULT_CONTEXT;
    TRY(read_text(own->file, text, error));
    if (!own->base_path)
        return STOKER_OK;
    console_catch_interrupts(); /* so that the unfinished file is removed */
    return file_writer_open(own->base_path, 0, &self->writer, error);
}

static int run(invocation *call) {
    const perplexity_settings *own = call->own;
    if (own->divergence ? !own->base_path : !own->file)
        return print_usage_error(call, own->divergence
                                           ? "--kl-divergence needs --kl-divergence-base PATH"
                                           : "give the text with -f PATH");
    if (own->chunks == 0 || (call->model.context && !scored_count(call->model.context)))
        return print_usage_error(call, "that leaves nothing to score: raise -c or --chunks");
    call->model.parallel = 1;
    if (!call->model.batch)
        call->model.batch = WHOLE_BATCH;
    scoring self = {0};
    buffer text = {0};
    stoker_model *model = NULL;
    stoker_error error;
    int status = open_files(call, &text, &self, &error) == STOKER_OK ? invocation_load(call, &model)
                                                                     : print_failure(&error);
    if (status == EXIT_SUCCESS &&
        measure(call, model, buffer_slice(&text), &self, &error) != STOKER_OK)
        status = print_failure(&error);
    stoker_model_free(model);
    if (self.writer)
        file_writer_discard(self.writer);
    file_map_close(&self.base);
    buffer_free(&text);
    return status;
}

const command perplexity_command = {
    .name = "perplexity",
    .summary = "Measure perplexity on a text, or KL divergence from another run",
    .examples =
        "stoker perplexity -m model.gguf -f text.txt\n"
        "stoker perplexity -m model.gguf -f text.txt -dev reference --kl-divergence-base base\n"
        "stoker perplexity -m model.gguf --kl-divergence-base base --kl-divergence\n",
    .uses = USES_SOURCE | USES_DEVICE,
    .options = perplexity_options,
    .options_size = sizeof(perplexity_settings),
    .run = run,
};
