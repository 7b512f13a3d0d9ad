/* One head on its way into attention: RoPE, and rounding keys, values and queries to integers. */
#include "backend/cpu/kernels/page.h"
#include "backend/cpu/kernels/parts.h"

#include <math.h>

static void turn_halves(const float *restrict cosines, const float *restrict sines, size_t pairs,
                        float *restrict first, float *restrict second) {
    for (size_t i = 0; i < pairs; i++) {
        const float a = first[i], b = second[i];
        first[i] = a * cosines[i] - b * sines[i];
        second[i] = b * cosines[i] + a * sines[i];
    }
}

static void turn_neighbours(const float *restrict cosines, const float *restrict sines,
                            size_t pairs, float *restrict x) {
    for (size_t i = 0; i < pairs; i++) {
        const float a = x[2 * i], b = x[2 * i + 1];
        x[2 * i] = a * cosines[i] - b * sines[i];
        x[2 * i + 1] = b * cosines[i] + a * sines[i];
    }
}

static void rotate(const rope *form, const float *turns, float *head) {
    const size_t pairs = (size_t)form->pairs;
    float *first = head + form->offset;
    if (form->adjacent)
        turn_neighbours(turns, turns + pairs, pairs, first);
    else
        turn_halves(turns, turns + pairs, pairs, first, first + pairs);
}

#define BUTTERFLY(x, distance)                                                                     \
    (SWAP_LANES(x, distance) +                                                                     \
     (vfloat)((vint)(x) ^ shift_up((vint){LANE_LIST(LANE_NUMBER)} / (distance), 31)))

static void spread(const float *factors, int size, float *head) {
    const int run = spread_size(size);
    for (int at = 0; at < size; at += LANES) {
        vfloat x = load_some(head + at, size - at) * load_some(factors + at, size - at);
        if (run > 1) {
            x = BUTTERFLY(x, 1);
            x = BUTTERFLY(x, 2);
            x = LANES > 4 ? BUTTERFLY(x, 4) : x;
            x = LANES > 8 ? BUTTERFLY(x, 8) : x;
        }
        store_some(head + at, x, size - at);
    }
    for (int distance = LANES; distance < run; distance *= 2)
        for (int first = 0; first < size; first += 2 * distance)
            for (float *x = head + first; x < head + first + distance; x += LANES) {
                const vfloat a = load_float(x), b = load_float(x + distance);
                store_float(x, a + b);
                store_float(x + distance, a - b);
            }
}

/* The scale at which no number passes `largest`, nor their length `longest`. */
static float choose_scale(const float *x, int size, float largest, float longest) {
    vint magnitudes = {0};
    vfloat squares = {0};
    for (int at = 0; at < size; at += LANES) {
        const vfloat some = load_some(x + at, size - at);
        magnitudes = larger_magnitude(magnitudes, some);
        squares = multiply_add(some, some, squares);
    }
    const float by_size = largest_magnitude(magnitudes) / largest;
    const float by_length = sqrtf(sum_of_lanes(squares)) / longest;
    return by_length > by_size ? by_length : by_size;
}

/* Writes whole vectors of words. */
static void round_to_words(const float *x, int size, float scale, int bits, int32_t *words) {
    const float inverse = scale > 0x1p-120F ? 1 / scale : 0;
    const int per_word = 32 / bits;
    for (int at = 0; at < size; at += per_word * LANES, words += LANES) {
        vint rounded[4] = {0};
        for (int i = 0, own = at; i < per_word && own < size; i++, own += LANES)
            rounded[i] = round_to_int(load_some(x + own, size - own) * inverse);
        store_int(words, bits == 8 ? narrow_to_bytes(rounded, true)
                                   : narrow_to_shorts(rounded[0], rounded[1]));
    }
}

static float round_key(const head_layout *head, const float *key, float largest, int32_t *words) {
    const float scale =
        choose_scale(key, head->key_size, head->key_bits == 8 ? 127 : largest, LONGEST_HEAD);
    round_to_words(key, head->key_size, scale, head->key_bits, words);
    return scale;
}

static void store_key(const head_layout *head, const float *key, uint8_t *stored, int slot) {
    page_head *page = (page_head *)stored;
    int32_t words[MAX_HEAD_SIZE / 2];
    page->key_scale[slot] = round_key(head, key, head->latent ? LARGEST_VALUE : INT16_MAX, words);
    if (head->latent)
        page->value_scale[slot] = page->key_scale[slot];
    const int32_t bias = head->key_bits == 8 ? (int32_t)0x80808080 : 0;
    for (int at = 0; at < head->key_steps; at++)
        page->keys[at][slot] = words[at] ^ bias;
}

static void store_value(const head_layout *head, const float *x, uint8_t *stored, int slot) {
    const int bits = head->value_bits, per_word = 32 / bits, shift = slot % per_word * bits;
    const float scale =
        choose_scale(x, head->value_size, bits == 8 ? 127 : LARGEST_VALUE, INFINITY);
    const float inverse = scale > 0x1p-120F ? 1 / scale : 0;
    const int32_t mask = (int32_t)(((1U << bits) - 1) << shift);
    ((page_head *)stored)->value_scale[slot] = scale;
    for (int at = 0; at < head->value_size; at += LANES) {
        int32_t *words = (int32_t *)(stored + head->values_at) + strip_start(bits, at) +
                         slot / per_word * strip_stride(head, at) + at % STRIP_WORDS;
        const vint rounded = round_to_int(load_some(x + at, head->value_size - at) * inverse);
        store_int(words, (load_int(words) & ~mask) | (shift_up(rounded, shift) & mask));
    }
}

static void pack_query(const head_layout *head, const float *query, float scale,
                       packed_query *packed) {
    int32_t words[MAX_HEAD_SIZE / 2];
    packed->scale = round_key(head, query, INT16_MAX, words) * scale * (float)M_LOG2E;
    memcpy(packed->words, words, (size_t)head->key_steps * sizeof *words);
    vint sums = {0};
    for (int at = 0; head->key_bits == 8 && at < head->key_steps; at += LANES)
        sums = dot_bytes(sums, splat_int((int32_t)0x80808080), load_int(words + at));
    REDUCE(sums, PLUS);
    packed->start = -sums[0];
}

void LEVELED(fill_heads)(cpu_kernels *kernels) {
    kernels->rotate = rotate;
    kernels->spread = spread;
    kernels->store_key = store_key;
    kernels->store_value = store_value;
    kernels->pack_query = pack_query;
}
