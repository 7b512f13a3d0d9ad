/* On the CPU a row's logits do not depend on how the work is cut up, to the last bit. */
#include "../backend/driver.h"
#include "../backend/fixture.h"
#include "../unit.h"
#include "base/random.h"

#include <stdlib.h>

/* Long enough for a second segment of attention. */
enum { WIDTH = 256, LENGTH = 1100, COMPARED = 100, LOGITS = 24, MOST_ROWS = 200 };

static value project(fixture *parts, value x, tensor_type type, int rows, value residual) {
    return graph_project(parts->model, (project_op){x,
                                                    residual,
                                                    fixture_norm(parts, x.width),
                                                    {fixture_matrix(parts, type, x.width, rows, 1)},
                                                    1});
}

static value attend(fixture *parts, value x, int window) {
    value rest = project(parts, x, TYPE_Q6_K, 4 * 32 + 2 * 32, (value){0});
    attention_op op = {.heads = 4, .rope = fixture_rope(parts, 16, true), .scale = 0.3F};
    op.cache = graph_add_cache(parts->model, (kv_cache){1, 32, 32, .window = window});
    op.q = fixture_take(parts, &rest, 4 * 32);
    op.k = fixture_take(parts, &rest, 32);
    op.v = rest;
    return project(parts, graph_attention(parts->model, op), TYPE_Q8_0, WIDTH, x);
}

static value recur(fixture *parts, value x) {
    const value wide = project(parts, x, TYPE_BF16, 3 * 32 + 2, (value){0});
    value rest = graph_convolve(
        parts->model, (convolve_op){wide, 4, fixture_vector(parts, 4 * wide.width, 0, 1), true});
    delta_op op = {.key_heads = 1,
                   1,
                   32,
                   32,
                   1e-6F,
                   DECAY_SOFTPLUS,
                   fixture_vector(parts, 1, -0.1F, 0),
                   fixture_vector(parts, 1, 0, 1)};
    op.q = fixture_take(parts, &rest, 32);
    op.k = fixture_take(parts, &rest, 32);
    op.v = fixture_take(parts, &rest, 32);
    op.decay = fixture_take(parts, &rest, 1);
    op.beta = rest;
    return project(parts, graph_delta(parts->model, op), TYPE_IQ4_NL, WIDTH, x);
}

/* Wide enough that one thread hands the gated product on rounded, and three do not always. */
static value feed_forward(fixture *parts, value x) {
    enum { HIDDEN = 8 * 256 - 32 };
    project_op gated = {x, .part_count = 2, .activation = {ACTIVATION_SILU}};
    for (int i = 0; i < 2; i++)
        gated.parts[i] = fixture_matrix(parts, TYPE_Q4_K, WIDTH, HIDDEN, 1);
    const matrix down = fixture_matrix(parts, TYPE_Q4_0, HIDDEN, WIDTH, 1);
    return graph_project(parts->model,
                         (project_op){graph_project(parts->model, gated), x, {0}, {down}, 1});
}

static void build(fixture *parts) {
    fixture_start(parts, 1);
    value x = recur(parts, attend(parts, fixture_input(parts, WIDTH), 100));
    x = graph_experts(parts->model, (experts_op){x,
                                                 project(parts, x, TYPE_F32, 5, (value){0}),
                                                 x,
                                                 fixture_norm(parts, WIDTH),
                                                 {SCORE_SOFTMAX, 3},
                                                 fixture_matrix(parts, TYPE_Q4_K, WIDTH, 32, 5),
                                                 fixture_matrix(parts, TYPE_IQ3_S, WIDTH, 32, 5),
                                                 fixture_matrix(parts, TYPE_Q5_1, 32, WIDTH, 5),
                                                 {ACTIVATION_SILU}});
    project(parts, feed_forward(parts, attend(parts, x, 0)), TYPE_Q5_K, LOGITS, (value){0});
    fixture_finish(parts);
}

/* Runs the same tokens in random chunks of up to `most_rows`, each beside some other sequence's. */
static void run(const graph *model, backend_options options, int most_rows, float *logits) {
    options.limits = (step_limits){2 * MOST_ROWS, MOST_ROWS, 2, 2 * LENGTH};
    stoker_error error;
    device cpu;
    driver *steps;
    assert_ok(device_find("cpu", &options, &cpu, &error));
    assert_ok(driver_create(&cpu, model, options, &steps, &error));
    int32_t tokens[LENGTH];
    uint64_t seed = 2;
    for (int i = 0; i < LENGTH; i++)
        tokens[i] = (int32_t)random_below(&seed, FIXTURE_TOKENS);
    for (int done = 0, count; done < LENGTH; done += count) {
        const int drawn = 1 + (int)random_below(&seed, (uint32_t)most_rows);
        count = MIN(drawn, LENGTH - done);
        const int outputs = CLAMP(done + count - (LENGTH - COMPARED), 0, count);
        const driver_rows parts[] = {{0, count, outputs, count > 8, tokens + done},
                                     {1, DIV_UP(count, 3), 0, true, tokens}};
        const step_result result = driver_step(steps, parts, most_rows > 1 ? 2 : 1, 0);
        if (outputs)
            memcpy(logits + (done + count - outputs - (LENGTH - COMPARED)) * LOGITS, result.logits,
                   (size_t)outputs * LOGITS * sizeof *logits);
    }
    driver_free(steps);
}

static void cutting_up_changes_no_bit(void **state) {
    (void)state;
    static const char *const levels[] = {"generic", "avx2", "avx-vnni", "avx512"};
    static float plain[COMPARED * LOGITS], cut[COMPARED * LOGITS];
    fixture parts = {0};
    build(&parts);
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        const char *type = i % 2 ? "i8" : "i16";
        backend_options options = {.threads = 1, levels[i], type, type};
        run(parts.model, options, 1, plain);
        assert_true(plain[0] != 0 && plain[0] != plain[LOGITS]);
        options.threads = 3;
        run(parts.model, options, 9, cut);
        assert_memory_equal(plain, cut, sizeof plain);
        options.memory = 1; /* the experts stay in the file */
        run(parts.model, options, MOST_ROWS, cut);
        assert_memory_equal(plain, cut, sizeof plain);
    }
    fixture_free(&parts);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(cutting_up_changes_no_bit)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
