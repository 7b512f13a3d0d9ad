/* What back ends rely on in the tensor types, the encoders, and GGUF under damage. */
#include "base/random.h"
#include "format/encode.h"
#include "format/gguf.h"
#include "format/quantize.h"
#include "tests/unit.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { COUNT = 8192 + 256 }; /* not a whole number of the encoder's strips */

#define EACH_TYPE(type) for (tensor_type type = 0; type < TYPE_LIMIT; type++)

static uint8_t bytes[4 * COUNT + 1];
static float weights[COUNT], decoded[COUNT];

static float rms_difference(const float *a, const float *b) {
    double sum = 0;
    for (int i = 0; i < COUNT; i++)
        sum += pow((double)a[i] - (b ? b[i] : 0), 2);
    return (float)sqrt(sum / COUNT);
}

static void any_bytes_stay_within_the_traits(void **state) {
    (void)state;
    uint64_t seed = 1;
    int types = 0;
    EACH_TYPE (type) {
        const type_traits *traits = type_traits_of(type);
        types += traits != NULL;
        for (int round = 0; traits && traits->unpack && round < 200; round++) {
            /* Of the exact size, so that a sanitizer sees any read past the block. */
            uint8_t *block_bytes = malloc((size_t)traits->block_bytes);
            assert_non_null(block_bytes);
            for (int i = 0; i < traits->block_bytes; i++)
                block_bytes[i] = round < 2 ? (uint8_t)-round : (uint8_t)random_next(&seed);
            integer_block block;
            traits->unpack(block_bytes, &block);
            free(block_bytes);
            for (int i = 0; i < traits->block_weights; i++) {
                const int group = i / traits->group_weights;
                assert_true(block.q[i] >= traits->q_min && block.q[i] <= traits->q_max);
                assert_true(!traits->levels || memchr(traits->levels, block.q[i], 16));
                assert_true(abs(block.group_scale[group]) <= traits->group_scale_limit);
                assert_true(traits->has_offset || (!block.offset && !block.group_offset[group]));
            }
        }
    }
    assert_int_equal(types, 29);
}

static void random_weights_have_their_deviation(void **state) {
    (void)state;
    EACH_TYPE (type) {
        if (!type_traits_of(type))
            continue;
        type_fill_random(type, bytes + 1, COUNT, 0.05F, 7);
        type_decode(type, bytes + 1, weights, COUNT);
        const float deviation = rms_difference(weights, NULL);
        if (!(deviation > 0.035F && deviation < 0.07F))
            fail_msg("%s: %g", type_traits_of(type)->name, deviation);
    }
}

/* Rounding to evenly spaced levels leaves an error of the step over the root of 12. */
static void encoders_beat_plain_rounding(void **state) {
    (void)state;
    uint64_t seed = 2;
    for (int i = 0; i < COUNT; i++)
        weights[i] = random_signed(&seed);
    EACH_TYPE (type) {
        const type_traits *traits = type_traits_of(type);
        if (!type_has_encoder(type))
            continue;
        assert_true(type_encode(type, weights, bytes + 1, COUNT));
        type_decode(type, bytes + 1, decoded, COUNT);
        const float step = traits->unpack ? 2.0F / (float)(traits->q_max - traits->q_min) : 0x1p-8F;
        if (!(rms_difference(weights, decoded) < step / sqrtf(12)))
            fail_msg("%s: %g", traits->name, rms_difference(weights, decoded));
    }
}

static void encoders_take_extreme_rows(void **state) {
    (void)state;
    static const float constants[] = {0, 1, -1, 3e4F, -0.001F, 1e-30F};
    EACH_TYPE (type) {
        for (size_t c = 0; type_has_encoder(type) && c < 2 * COUNT_OF(constants); c++) {
            /* All alike, then alone among zeros. */
            const float value = constants[c / 2];
            for (int i = 0; i < COUNT; i++)
                weights[i] = c % 2 && i % 256 != 77 ? 0 : value;
            assert_true(type_encode(type, weights, bytes, COUNT));
            type_decode(type, bytes, decoded, COUNT);
            for (int i = 0; i < COUNT; i++)
                if (!(fabsf(decoded[i] - weights[i]) <= fabsf(value) / 32 + 1e-5F))
                    fail_msg("%s: %g became %g", type_traits_of(type)->name, weights[i],
                             decoded[i]);
        }
    }
}

static void encoders_refuse_what_they_cannot_hold(void **state) {
    (void)state;
    memset(weights, 0, sizeof weights);
    EACH_TYPE (type) {
        if (!type_has_encoder(type))
            continue;
        weights[COUNT - 1] = NAN;
        assert_false(type_encode(type, weights, bytes, COUNT));
        weights[COUNT - 1] = -INFINITY;
        assert_false(type_encode(type, weights, bytes, COUNT));
        weights[COUNT - 1] = 1e9F;
        assert_int_equal(type_encode(type, weights, bytes, COUNT),
                         type == TYPE_F32 || type == TYPE_BF16);
    }
}

/* ---- Files ---- */

static char folder[] = "/tmp/stoker-format-XXXXXX", path[64];

static const uint8_t *reversed_row(const tensor *self, int64_t row) {
    return self->data + (size_t)(tensor_row_count(self) - 1 - row) * self->row_bytes;
}

static model_file *build_file(void) {
    static const slice words[] = {{"a", 1}, {"", 0}, {"b\0c", 3}};
    static const int16_t numbers[] = {-2, 300};
    stoker_error error;
    model_file *file = NULL;
    assert_ok(model_file_create("built", "test", &file, &error));
    meta_set_u32(file, "count", 1);
    meta_set_u32(file, "count", 4000000000U);
    meta_set_f32(file, "real", 0.5F);
    meta_set_bool(file, "flag", true);
    meta_set_string(file, "text", SLICE("words"));
    meta_set_array(file, "words", META_STRING, words, COUNT_OF(words));
    meta_set_array(file, "numbers", META_I16, numbers, COUNT_OF(numbers));
    type_fill_random(TYPE_F32, weights, COUNT, 1, 3);
    tensor added = {.name = "m.weight", .dims = 2, .shape = {32, 3}, .data = (uint8_t *)weights};
    added.locate_row = reversed_row;
    model_file_add_tensor(file, &added);
    model_file_add_tensor(file,
                          &(tensor){.name = "v", .dims = 1, .shape = {5}, .data = added.data});
    assert_ok(model_file_finish(file, &error));
    return file;
}

static void check_built(const model_file *file) {
    int64_t integer;
    slice text;
    assert_int_equal(meta_integer(file, "count", 0), 4000000000U);
    assert_int_equal(meta_integer(file, "flag", 0), 1);
    assert_int_equal(meta_integer(file, "real", 9), 9);
    assert_int_equal(meta_integer(file, "numbers", 9), 9);
    assert_true(meta_number(file, "real", 0) == 0.5 && meta_number(file, "count", 0) == 4e9);
    assert_string_equal(meta_string(file, "text", ""), "words");
    assert_null(meta_string(file, "words", NULL));
    assert_true(meta_integer_at(meta_find(file, "numbers"), 0, &integer) && integer == -2);
    assert_false(meta_integer_at(meta_find(file, "numbers"), 2, &integer));
    assert_true(meta_string_at(meta_find(file, "words"), 2, &text));
    assert_true(slice_equal(text, SLICE("b\0c")));
    assert_null(model_file_tensor(file, "m"));
    assert_memory_equal(tensor_row(model_file_tensor(file, "m.weight"), 0), weights + 64, 128);
    assert_memory_equal(tensor_row(model_file_tensor(file, "v"), 0), weights, 20);
}

static void write_built(void) {
    stoker_error error;
    model_file *file = build_file();
    check_built(file);
    file_remove(path);
    assert_ok(model_file_quantize(file, path, "F32", 1, NULL, &error));
    model_file_free(file);
}

static void a_built_file_reads_back(void **state) {
    (void)state;
    stoker_error error;
    model_file *file = NULL;
    write_built();
    assert_ok(gguf_open(path, &file, &error));
    tensor_release_rows(model_file_tensor(file, "m.weight"), 0, 3);
    check_built(file);
    model_file_free(file);
}

static bool refuse(void *user, const char *task, uint64_t done, uint64_t total) {
    (void)user, (void)task, (void)done, (void)total;
    return false;
}

static void requantizing_leaves_no_file(void **state) {
    (void)state;
    stoker_error error;
    model_file *file = build_file();
    setenv("XDG_CACHE_HOME", folder, 1);
    assert_fails(
        model_file_requantize(&file, "Q8_0", 1, &(stoker_observer){.progress = refuse}, &error),
        STOKER_CANCELLED, "cancelled");
    assert_ok(model_file_requantize(&file, "q8_0", 1, NULL, &error));
    assert_int_equal(model_file_tensor(file, "m.weight")->type, TYPE_Q8_0);
    assert_string_equal(file->path, "built");
    assert_string_equal(model_file_weight_type(file), "Q8_0");
    assert_int_equal(rmdir(arena_printf(&file->memory, "%s/stoker/requantize", folder)), 0);
    assert_int_equal(rmdir(arena_printf(&file->memory, "%s/stoker", folder)), 0);
    model_file_free(file);
}

/* Whatever opens must lie inside the file. */
static bool opens(const char *contents, size_t size) {
    stoker_error error;
    model_file *file = NULL;
    FILE *stream = fopen(path, "r+b");
    assert_true(stream && fwrite(contents, 1, size, stream) == size && fclose(stream) == 0);
    assert_int_equal(truncate(path, (off_t)size), 0);
    if (gguf_open(path, &file, &error) != STOKER_OK) {
        assert_true(!file && strstr(error.message, path) && !strchr(error.message, '\n'));
        return false;
    }
    const file_map map = file->maps.items[0];
    for (size_t i = 0; i < file->tensors.count; i++) {
        const tensor *next = &file->tensors.items[i];
        assert_true(next->data >= map.data && next->data + tensor_bytes(next) <= map.data + size);
    }
    model_file_free(file);
    return true;
}

static void damage_is_survived(void **state) {
    (void)state;
    stoker_error error;
    buffer whole = {0};
    write_built();
    assert_ok(file_read(path, &whole, &error));
    const size_t padding = GGUF_ALIGNMENT - 5 * sizeof(float);
    for (size_t size = 0; size <= whole.size; size++)
        assert_int_equal(opens(whole.data, size), size >= whole.size - padding);

    static const uint8_t replacements[] = {0, 1, 8, 9, 0x7f, 0x80, 0xff};
    for (size_t at = 0; at < whole.size - 96 * sizeof(float); at++) {
        const char original = whole.data[at];
        for (size_t i = 0; i < COUNT_OF(replacements); i++) {
            whole.data[at] = (char)replacements[i];
            opens(whole.data, whole.size);
        }
        whole.data[at] = original;
    }
    buffer_free(&whole);
}

static int create_folder(void **state) {
    (void)state;
    return !mkdtemp(folder) || snprintf(path, sizeof path, "%s/model.gguf", folder) < 0;
}

static int remove_folder(void **state) {
    (void)state;
    file_remove(path);
    return rmdir(folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_bytes_stay_within_the_traits),
        cmocka_unit_test(random_weights_have_their_deviation),
        cmocka_unit_test(encoders_beat_plain_rounding),
        cmocka_unit_test(encoders_take_extreme_rows),
        cmocka_unit_test(encoders_refuse_what_they_cannot_hold),
        cmocka_unit_test(a_built_file_reads_back),
        cmocka_unit_test(requantizing_leaves_no_file),
        cmocka_unit_test(damage_is_survived),
    };
    return cmocka_run_group_tests_name("format", tests, create_folder, remove_folder);
}
