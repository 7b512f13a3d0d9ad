/* Never reading a prompt twice: the cache on disk, preparations, and the reasons for misses. */
#include "rig.h"

#include "base/battery.h"
#include "base/file.h"
#include "base/paths.h"
#include "base/random.h"

#include <stdlib.h>

enum { PLENTY = 1 << 24, PAGE_FILE = 64 + PAGE_TOKENS * sizeof(int32_t) };

static char home[] = "/tmp/stoker-test-XXXXXX";
static arena memory;

static path_list files_like(const char *pattern) {
    path_list found = {0};
    assert_true(paths_matching(&memory, slice_of(home),
                               arena_printf(&memory, "/stoker/prompts/%s", pattern), &found));
    return found;
}

static size_t count_files(const char *pattern) {
    const path_list found = files_like(pattern);
    free((void *)found.items);
    return found.count;
}

static uint64_t survey(bool clear) {
    stoker_error error;
    char *folder;
    uint64_t bytes;
    assert_ok(stoker_disk_cache(clear, &folder, &bytes, &error));
    stoker_free(folder);
    return bytes;
}

static rig *boot(int kind) {
    return rig_create(kind, (stoker_model_options){.disk_cache = PLENTY, .no_drafts = true});
}

static rig *restart(rig *self) {
    const int kind = self->kind;
    const stoker_model_options options = self->model.options;
    const uint64_t seed = self->seed;
    rig_free(self);
    self = rig_create(kind, options);
    self->seed = seed;
    return self;
}

/* ---- On disk ---- */

static void a_restart_computes_only_the_new_turn(void **state) {
    (void)state;
    enum { SYSTEM = 300, TURN = 70, REPLY = 20 };
    EACH_KIND(kind) {
        survey(true);
        rig *self = boot(kind);
        int32_t tokens[CONTEXT];
        fill_random(tokens, CONTEXT, &self->seed);
        engine_request request = {0};
        for (int count = SYSTEM + TURN, known = 0; count < 900; count += REPLY + TURN) {
            request = greedy_request(tokens, count, REPLY);
            request.branch_points = &(size_t){SYSTEM};
            request.branch_point_count = 1;
            const stoker_usage usage = ask(self, request, tokens);
            assert_int_equal(usage.cached_tokens, known);
            assert_int_equal(usage.restored_tokens, known);
            assert_int_equal(usage.miss.cause, STOKER_MISS_NONE);
            archive_flush(self->work.disk);
            assert_in_range(fake.saves, 1, known ? 12 : 20);
            known = count + REPLY - 1;
            self = restart(self);
        }
        /* Earlier turns leave no snapshots behind, but the instructions keep theirs. */
        assert_int_equal(count_files("*.tokens"), 1);
        assert_int_equal(count_files("*.state"), fake_kinds[kind].recurrent ? 3 : 0);
        tokens[SYSTEM] = (tokens[SYSTEM] + 1) % FAKE_VOCABULARY;
        assert_int_equal(cached(self, tokens, 500), SYSTEM);
        rig_free(self);
    }
}

static void a_place_where_prompts_part_outlives_turns_and_restarts(void **state) {
    (void)state;
    survey(true);
    rig *self = boot(FAKE_RECURRENT);
    int32_t tokens[900];
    fill_random(tokens, 900, &self->seed);
    for (int32_t date = 0; date < 3; date++) {
        tokens[333] = date;
        assert_int_equal(cached(self, tokens, 600), date == 2 ? 333 : 0);
        self = restart(self);
        assert_int_equal(cached(self, tokens, 900), 599);
        self = restart(self);
    }
    rig_free(self);
}

static void scopes_and_settings_share_nothing(void **state) {
    (void)state;
    survey(true);
    rig *self = boot(FAKE_DENSE);
    int32_t tokens[400];
    fill_random(tokens, 400, &self->seed);
    engine_request request = greedy_request(tokens, 400, 3);
    request.transient = true;
    ask(self, request, NULL);
    cached(self, tokens, 100);
    self = restart(self);
    assert_int_equal(survey(false), 0);
    request.transient = false;
    request.cache_scope = "first key";
    ask(self, request, NULL);
    self = restart(self);
    assert_int_equal(cached(self, tokens, 400), 0);
    assert_int_equal(ask(self, request, NULL).restored_tokens, 399);
    self->model.options.isa = "another";
    self = restart(self);
    assert_int_equal(ask(self, request, NULL).cached_tokens, 0);
    rig_free(self);
}

static void damage(const path_list *files, size_t index, uint64_t *seed) {
    stoker_error error;
    buffer bytes = {0};
    const uint32_t way = random_below(seed, 4);
    /* The third way puts another whole file in its place. */
    assert_ok(file_read(files->items[(index + (way == 2)) % files->count], &bytes, &error));
    if (way == 0)
        bytes.data[random_below(seed, (uint32_t)bytes.size)] ^= 4;
    if (way == 1)
        bytes.size = random_below(seed, (uint32_t)bytes.size);
    assert_ok(file_write(files->items[index], FILE_REPLACE | FILE_UNSYNCED, buffer_slice(&bytes),
                         &error));
    if (way == 3)
        file_remove(files->items[index]);
    buffer_free(&bytes);
}

static void any_damaged_file_is_dropped_and_written_again(void **state) {
    (void)state;
    EACH_KIND(kind) {
        survey(true);
        rig *self = boot(kind);
        int32_t tokens[300];
        fill_random(tokens, 300, &self->seed);
        cached(self, tokens, 290);
        self = restart(self);
        const path_list files = files_like("*");
        int losses = 0;
        for (size_t i = 0; i < files.count; i++) {
            if (!file_stat(files.items[(i + 1) % files.count]).exists ||
                !file_stat(files.items[i]).exists)
                continue;
            damage(&files, i, &self->seed);
            self = restart(self);
            losses += cached(self, tokens, 290) < 289;
            self = restart(self);
            assert_int_equal(cached(self, tokens, 290), 289);
            archive_flush(self->work.disk);
        }
        assert_true(losses >= 3);
        free((void *)files.items);
        rig_free(self);
    }
}

static void files_expire_after_a_week(void **state) {
    (void)state;
    survey(true);
    rig *self = boot(FAKE_DENSE);
    int32_t tokens[400];
    fill_random(tokens, 400, &self->seed);
    for (int64_t days = 6; days <= 8; days += 2) {
        cached(self, tokens, 400);
        archive_flush(self->work.disk);
        const path_list files = files_like("*");
        for (size_t i = 0; i < files.count; i++)
            assert_true(path_set_time(files.items[i], file_stat(files.items[i]).modified_ns -
                                                          days * 86400 * 1000000000));
        free((void *)files.items);
        self = restart(restart(self));
        assert_int_equal(survey(false) > 0, days < 7);
        assert_int_equal(cached(self, tokens, 400), days < 7 ? 399 : 0);
    }
    rig_free(self);
}

static void the_size_is_capped_and_the_oldest_end_goes_first(void **state) {
    (void)state;
    enum { CAPACITY = 44 * PAGE_FILE };
    survey(true);
    rig *self =
        rig_create(FAKE_DENSE, (stoker_model_options){.context = 8192, .disk_cache = CAPACITY});
    static int32_t tokens[3][6000];
    for (int i = 0; i < 3; i++) {
        fill_random(tokens[i], 6000, &self->seed);
        cached(self, tokens[i], 400 + 100 * i);
        self = restart(self);
        assert_in_range(survey(false), 1, CAPACITY);
    }
    const int kept = cached(self, tokens[0], 400);
    assert_true(kept > 0 && kept < 399);
    assert_int_equal(cached(self, tokens[2], 600), 599);
    cached(self, tokens[1], 6000);
    rig_free(self);
    assert_in_range(survey(false), 1, CAPACITY);
}

static void replies_are_right_in_any_order_of_events_and_restarts(void **state) {
    (void)state;
    static crowd all;
    EACH_KIND(kind) {
        all = (crowd){0};
        for (int trial = 0; trial < 2; trial++) {
            survey(true);
            stoker_model_options options = {
                .context = 700, .parallel = 2, .disk_cache = trial ? PLENTY : 100 * PAGE_FILE};
            options.memory = least_memory(kind, options) + (uint64_t)trial * 30 * FAKE_UNIT;
            rig *self = rig_create(kind, options);
            choose_topics(&all, &self->seed);
            for (int life = 0; life < 4; life++, self = restart(self))
                stir(self, &all, 200);
            rig_free(self);
        }
        assert_true(all.restored > 1000);
    }
}

/* ---- Preparations ---- */

static void prepare(rig *self, const int32_t *tokens, int count) {
    stoker_error error;
    const engine_request request = greedy_request(tokens, count, -1);
    engine_job *job;
    assert_ok(job_create(&request, FAKE_VOCABULARY, CONTEXT, &self->bell, &job, &error));
    job->is_preparation = true;
    scheduler_add(&self->work, job);
}

static void settle(rig *self) {
    while (self->work.running || self->work.preparations)
        turn(self);
}

static void a_preparation_gives_way_at_once_and_goes_on_later(void **state) {
    (void)state;
    EACH_KIND(kind) {
        rig *self = rig_create(kind, (stoker_model_options){.batch = 100, .no_drafts = true});
        int32_t tokens[900], side[50];
        fill_random(tokens, 900, &self->seed);
        fill_random(side, 50, &self->seed);
        prepare(self, tokens, 800);
        turn(self);
        assert_int_equal(scheduler_get_stats(&self->work).running, 0);
        cached(self, side, 50);
        assert_int_equal(fake.rows, 100 + 52);
        settle(self);
        assert_int_equal(fake.rows, 800 + 52);
        assert_int_equal(scheduler_get_stats(&self->work).prompt_tokens, 50);

        /* Once its turn has come, it is needless. */
        prepare(self, tokens, 850);
        assert_int_equal(cached(self, tokens, 900), 800);
        settle(self);
        assert_int_equal(fake.rows, 902 + 52);
        rig_free(self);
    }
}

static void preparations_are_bounded(void **state) {
    (void)state;
    rig *self = rig_create(FAKE_DENSE, (stoker_model_options){.batch = 100});
    int32_t tokens[320];
    fill_random(tokens, 320, &self->seed);
    for (int i = 0; i < 10; i++)
        prepare(self, tokens + i, 300);
    turn(self);
    self->work.running->prepared_seconds = 1000;
    settle(self);
    assert_int_equal(fake.rows, 100 + 3 * 300);
    rig_free(self);
}

static void only_the_machines_own_battery_counts(void **state) {
    (void)state;
    stoker_error error;
    const char *const attributes[][3] = {{"mouse", "scope", "Device\n"},
                                         {"mouse", "status", "Discharging\n"},
                                         {"BAT0", "status", "Not charging\n"},
                                         {"BAT1", "status", "Discharging\n"}};
    for (size_t i = 0; i < COUNT_OF(attributes); i++) {
        assert_false(battery_is_draining(home));
        const char *supply = arena_printf(&memory, "%s/%s", home, attributes[i][0]);
        assert_ok(folder_create(supply, 0, &error));
        assert_ok(file_write(arena_printf(&memory, "%s/%s", supply, attributes[i][1]),
                             FILE_UNSYNCED, slice_of(attributes[i][2]), &error));
    }
    assert_true(battery_is_draining(home));
}

/* ---- Misses ---- */

static void a_miss_counts_what_was_read_before(void **state) {
    (void)state;
    rig *self =
        rig_create(FAKE_DENSE, (stoker_model_options){.memory = (WEIGHT_UNITS + 18) * FAKE_UNIT});
    int32_t tokens[1000], other[1000];
    fill_random(tokens, 1000, &self->seed);
    fill_random(other, 1000, &self->seed);
    cached(self, tokens, 600);

    /* A hundred tokens are dropped, and new ones follow the old. */
    memmove(tokens + 200, tokens + 300, 300 * sizeof *tokens);
    fill_random(tokens + 500, 50, &self->seed);
    stoker_usage usage = ask(self, greedy_request(tokens, 550, 3), NULL);
    assert_int_equal(usage.miss.cause, STOKER_MISS_CHANGED);
    assert_int_equal(usage.miss.position, 200);
    assert_int_equal(usage.miss.tokens, 300);
    assert_true(usage.miss.seconds > 0 && usage.miss.seconds < usage.prompt_seconds);

    memcpy(other, tokens, 100 * sizeof *tokens);
    assert_int_equal(ask(self, greedy_request(other, 1000, 3), NULL).miss.cause, STOKER_MISS_NONE);
    usage = ask(self, greedy_request(tokens, 550, 3), NULL);
    assert_int_equal(usage.miss.cause, STOKER_MISS_EVICTED);
    assert_int_equal(usage.miss.position, usage.cached_tokens);
    assert_int_equal(usage.miss.tokens, 549 - usage.cached_tokens);
    rig_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_restart_computes_only_the_new_turn),
        cmocka_unit_test(a_place_where_prompts_part_outlives_turns_and_restarts),
        cmocka_unit_test(scopes_and_settings_share_nothing),
        cmocka_unit_test(any_damaged_file_is_dropped_and_written_again),
        cmocka_unit_test(files_expire_after_a_week),
        cmocka_unit_test(the_size_is_capped_and_the_oldest_end_goes_first),
        cmocka_unit_test(replies_are_right_in_any_order_of_events_and_restarts),
        cmocka_unit_test(a_preparation_gives_way_at_once_and_goes_on_later),
        cmocka_unit_test(preparations_are_bounded),
        cmocka_unit_test(only_the_machines_own_battery_counts),
        cmocka_unit_test(a_miss_counts_what_was_read_before),
    };
    if (!mkdtemp(home) || setenv("XDG_CACHE_HOME", home, 1) != 0)
        return EXIT_FAILURE;
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    path_remove(home);
    arena_free(&memory);
    return failures;
}
