/* Text, JSON, memory, files and the thread pool. */
#include "../unit.h"
#include "base/file.h"
#include "base/half.h"
#include "base/json.h"
#include "base/machine.h"
#include "base/random.h"
#include "base/thread.h"
#include "base/thread_pool.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

static void assert_takes(buffer *out, const char *expected) {
    char *text = buffer_take(out);
    assert_string_equal(text, expected);
    free(text);
}

/* The expected texts are what Python's bytes.decode(errors="replace") gives. */
static void broken_utf8_is_replaced(void **state) {
    (void)state;
    static const char *const pairs[][2] = {
        {"a\xf0\x9f\x98\x80", "a\xf0\x9f\x98\x80"},
        {"a\xf0\x9f", "a\uFFFD"},
        {"\xf0\x9f\x98z", "\uFFFDz"},
        {"\xc0\xaf", "\uFFFD\uFFFD"},
        {"\xed\xa0\x80", "\uFFFD\uFFFD\uFFFD"},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        buffer out = {0};
        buffer_append_utf8(&out, slice_of(pairs[i][0]));
        assert_takes(&out, pairs[i][1]);
    }
    assert_int_equal(utf8_partial_tail(SLICE("a\xe0")), 1);
    assert_int_equal(utf8_partial_tail(SLICE("a\xf4\x8f\xbf")), 3);
    assert_int_equal(utf8_partial_tail(SLICE("a\xf4\x90")), 0);
    assert_int_equal(utf8_partial_tail(SLICE("a\xc3\xa9")), 0);
}

/* The expected texts are what Python's json.dumps gives. */
static void json_is_written_like_python(void **state) {
    (void)state;
    static const char *const pairs[][2] = {
        {"\xef\xbb\xbf{\"b\":1,\"a\":[true,null]}\r\n", "{\"b\": 1, \"a\": [true, null]}"},
        {"[0.1,1e16,1e15,1e-5,0.0001,-0.0,100.0]",
         "[0.1, 1e+16, 1000000000000000.0, 1e-05, 0.0001, -0.0, 100.0]"},
        {"\"a\\u0000\\n\u00e9\U0001F600\"", "\"a\\u0000\\n\\u00e9\\ud83d\\ude00\""},
        {"-12", "-12"},
        {"[123456789012345678901234567890,-9223372036854775809,9223372036854775807]",
         "[123456789012345678901234567890, -9223372036854775809, 9223372036854775807]"},
        {"{\"a\\u0000b\" :\"12345678901234567890123\",\"a\\\\u0000\":1,\"a\":2}",
         "{\"a\\u0000b\": \"12345678901234567890123\", \"a\\\\u0000\": 1, \"a\": 2}"},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        arena memory = {0};
        stoker_error error;
        const json *value;
        assert_ok(json_parse(&memory, slice_of(pairs[i][0]), &value, &error));
        buffer out = {0};
        json_write(&out, value, &(json_style){", ", ": ", .ascii = true});
        assert_takes(&out, pairs[i][1]);
        arena_free(&memory);
    }
}

static void bad_json_is_refused(void **state) {
    (void)state;
    arena memory = {0};
    stoker_error error;
    const json *value;
    const slice texts[] = {SLICE(""), SLICE("{\"a\":"), SLICE("[1] x"), SLICE("[1]\0"),
                           SLICE("[1,]")};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        assert_fails(json_parse(&memory, texts[i], &value, &error), STOKER_INVALID, "invalid JSON");
    char deep[10000];
    memset(deep, '[', sizeof deep);
    assert_fails(json_parse(&memory, (slice){deep, sizeof deep}, &value, &error), STOKER_INVALID,
                 "nested");
    arena_free(&memory);
}

static void halves_round_to_nearest_even(void **state) {
    (void)state;
    for (uint16_t bits = 0; bits < 0x7bff; bits++) {
        const float low = f16_to_float(bits), high = f16_to_float(bits + 1);
        const float middle = (low + high) / 2;
        assert_int_equal(f16_from_float(-low), bits | 0x8000);
        assert_int_equal(f16_from_float(middle), bits + bits % 2);
        assert_int_equal(f16_from_float(nextafterf(middle, 0)), bits);
    }
    assert_true(f16_to_float(0x3c00) == 1 && f16_to_float(1) == 0x1p-24F);
    assert_true(isinf(f16_to_float(f16_from_float(65520))));
    assert_true(isnan(bf16_to_float(bf16_from_float(NAN))));
}

static void an_arena_keeps_to_its_limit(void **state) {
    (void)state;
    arena memory = {.limit = 1 << 16};
    assert_non_null(arena_alloc(&memory, 1, 1 << 15));
    assert_null(arena_alloc(&memory, 1, 1 << 16));
    assert_null(arena_alloc(&memory, SIZE_MAX / 2, 4));
    assert_true(memory.failed);
    arena_free(&memory);
}

static void a_file_appears_whole_and_replaces_nothing_unasked(void **state) {
    (void)state;
    char folder[] = "/tmp/stoker-test-XXXXXX";
    assert_non_null(mkdtemp(folder));
    arena memory = {0};
    stoker_error error;
    const char *path = arena_printf(&memory, "%s/file", folder);
    file_writer *late;
    assert_ok(file_writer_open(path, 0, &late, &error));
    file_writer_append(late, "late", 4);
    assert_false(file_stat(path).exists);
    assert_ok(file_write(path, 0, SLICE("first"), &error));
    assert_fails(file_writer_commit(late, &error), STOKER_IO, "exists");
    buffer text = {0};
    assert_ok(file_read(path, &text, &error));
    assert_takes(&text, "first");
    assert_ok(file_write(path, FILE_REPLACE, SLICE("second"), &error));
    assert_int_equal(file_stat(path).size, 6);
    assert_int_equal(unlink(path), 0);
    assert_int_equal(rmdir(folder), 0);
    arena_free(&memory);
}

static void count_index(void *context, size_t index, int worker) {
    ((atomic_int *)context)[index] += worker < 5 ? 1 : 100;
}

static void a_pool_runs_each_index_once(void **state) {
    (void)state;
    thread_pool *pool;
    stoker_error error;
    assert_ok(thread_pool_create(5, &pool, &error));
    uint64_t seed = 1;
    for (int round = 0; round < 2000; round++) {
        atomic_int counts[64] = {0};
        const size_t count = random_below(&seed, 64);
        if (round % 500 == 0)
            clock_sleep(0.01); /* so that the workers have to be woken */
        thread_pool_for(pool, count, count_index, counts);
        for (size_t i = 0; i < COUNT_OF(counts); i++)
            assert_int_equal(counts[i], i < count);
    }
    thread_pool_free(pool);
    assert_in_range(machine_thread_count(), 1, sysconf(_SC_NPROCESSORS_ONLN));
    assert_in_range(machine_memory_available(), 1, machine_memory_total());
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(broken_utf8_is_replaced),
        cmocka_unit_test(json_is_written_like_python),
        cmocka_unit_test(bad_json_is_refused),
        cmocka_unit_test(halves_round_to_nearest_even),
        cmocka_unit_test(an_arena_keeps_to_its_limit),
        cmocka_unit_test(a_file_appears_whole_and_replaces_nothing_unasked),
        cmocka_unit_test(a_pool_runs_each_index_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
