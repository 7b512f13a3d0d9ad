/* Attention, one page at a time, in integers: scores, their exponentials rounded to weights with a
 * scale for each query and page, and the weighted sum of the values. */
#include "backend/cpu/kernels/page.h"
#include "backend/cpu/kernels/parts.h"

#include <math.h>

enum {
    PAGE_VECTORS = PAGE_TOKENS / LANES,
    PATCH_VECTORS = REGISTERS == 32 ? 4 : 2,
    PATCH_QUERIES = 6,
    /* Exponentials may grow to 2^this before the sums are rescaled, which is then rare. */
    HEADROOM = 24,
};

static const float NO_SHIFT = -1e30F;

/* Some queries against one page. */
typedef struct page_work {
    const head_layout *head;
    const page_head *page;
    const int32_t *values;
    int position; /* of the page's first key */
    const uint8_t *queries;
    uint8_t *partials;
    vfloat *totals; /* for each query, lane by lane */
    /* The next page is asked for little by little, as the products go on. */
    const uint8_t *next_page;
    size_t asked, ask_step;
    vfloat scores[PATCH_QUERIES][PAGE_VECTORS];
    vint weights[PATCH_QUERIES][PAGE_VECTORS / 2];
    float weight_scale[PATCH_QUERIES];
} page_work;

/* Stored vectors by broadcast words. */
typedef struct product {
    int queries, vectors, bits; /* constants */
    bool broadcast_is_unsigned;
    const int32_t *stored;
    int stored_stride, steps;
    const uint8_t *words;
    size_t words_stride;
} product;

INLINE void multiply(page_work *work, product p, vint sums[PATCH_QUERIES][PATCH_VECTORS]) {
    const uint8_t *next_page = work->next_page;
    const size_t ask_step = work->ask_step;
    size_t asked = work->asked;
    work->asked += (size_t)p.steps * ask_step;
    ROLLED_FOR (int at = 0; at < p.steps; at++, asked += ask_step) {
        vint stored[PATCH_VECTORS];
        UNROLLED_FOR (int r = 0; r < p.vectors; r++) {
            stored[r] = load_int(p.stored + r * LANES);
            if (r * VECTOR_BYTES % 64 == 0)
                prefetch_far(next_page, (ptrdiff_t)asked + r * VECTOR_BYTES);
        }
        UNROLLED_FOR (int t = 0; t < p.queries; t++) {
            const vint word = splat_word(p.words + t * p.words_stride);
            UNROLLED_FOR (int r = 0; r < p.vectors; r++)
                sums[t][r] = p.bits == 16              ? dot_shorts(sums[t][r], stored[r], word)
                             : p.broadcast_is_unsigned ? dot_bytes(sums[t][r], word, stored[r])
                                                       : dot_bytes(sums[t][r], stored[r], word);
        }
        p.stored += p.stored_stride;
        p.words += sizeof(int32_t);
    }
}

INLINE const packed_query *query_at(const page_work *work, int index) {
    return (const packed_query *)(work->queries + index * query_bytes(work->head));
}

INLINE partial_result *partial_at(const page_work *work, int index) {
    return (partial_result *)(work->partials + index * partial_bytes(work->head));
}

/* Leaves the scores without the query's own scale. */
INLINE void score(page_work *work, int queries, int bits) {
    ROLLED_FOR (int first = 0; first < PAGE_VECTORS; first += PATCH_VECTORS) {
        vint sums[PATCH_QUERIES][PATCH_VECTORS] = {0};
        UNROLLED_FOR (int t = 0; t < queries; t++)
            UNROLLED_FOR (int r = 0; r < PATCH_VECTORS; r++)
                sums[t][r] = splat_int(bits == 8 ? query_at(work, t)->start : 0);
        multiply(work,
                 (product){queries, PATCH_VECTORS, bits, false, work->page->keys[0] + first * LANES,
                           PAGE_TOKENS, work->head->key_steps,
                           (const uint8_t *)query_at(work, 0)->words, query_bytes(work->head)},
                 sums);
        UNROLLED_FOR (int t = 0; t < queries; t++)
            UNROLLED_FOR (int r = 0; r < PATCH_VECTORS; r++)
                work->scores[t][first + r] =
                    to_float(sums[t][r]) * load_float(work->page->key_scale + (first + r) * LANES);
    }
}

static void rescale(const head_layout *head, partial_result *partial, float factor) {
    for (int at = 0; at < head->padded_values; at += LANES)
        store_float(partial->sum + at, load_float(partial->sum + at) * factor);
}

/* The rare ways: some positions are hidden, or the shift has to rise. */
static void __attribute__((noinline)) shift_scores(page_work *work, int t,
                                                   vfloat shifted[PAGE_VECTORS]) {
    const packed_query *query = query_at(work, t);
    partial_result *partial = partial_at(work, t);
    vint hidden[PAGE_VECTORS];
    vfloat largest = splat(NO_SHIFT);
    for (int i = 0; i < PAGE_VECTORS; i++) {
        const vint positions = (vint){LANE_LIST(LANE_NUMBER)} + (work->position + i * LANES);
        hidden[i] = (positions < query->first) | (positions > query->last);
        largest = max_float(choose(hidden[i], largest, work->scores[t][i] * query->scale), largest);
    }
    const float top = max_of_lanes(largest)[0];
    if (top > partial->shift + HEADROOM) {
        if (partial->shift != NO_SHIFT) {
            const float factor = exp2f(partial->shift - top);
            rescale(work->head, partial, factor);
            work->totals[t] *= factor;
        }
        partial->shift = top;
    }
    for (int i = 0; i < PAGE_VECTORS; i++)
        shifted[i] = choose(
            hidden[i], splat(-INFINITY),
            min_float(splat(2 * HEADROOM), multiply_add(work->scores[t][i], splat(query->scale),
                                                        splat(-partial->shift))));
}

/* Turns a query's scores into exponentials times the values' scales, and returns the largest. */
INLINE vfloat exponentiate(page_work *work, int t) {
    const packed_query *query = query_at(work, t);
    const vfloat scale = splat(query->scale), shift = splat(-partial_at(work, t)->shift);
    vfloat shifted[PAGE_VECTORS], largest = splat(NO_SHIFT);
    UNROLLED_FOR (int i = 0; i < PAGE_VECTORS; i++) {
        shifted[i] = multiply_add(work->scores[t][i], scale, shift);
        largest = i ? max_float(shifted[i], largest) : shifted[i];
    }
    if (__builtin_expect(any_greater(largest, splat(HEADROOM)) || query->first > work->position ||
                             query->last < work->position + PAGE_TOKENS - 1,
                         0)) {
        vfloat again[PAGE_VECTORS];
        shift_scores(work, t, again);
        UNROLLED_FOR (int i = 0; i < PAGE_VECTORS; i++)
            shifted[i] = again[i];
    }
    vfloat total = work->totals[t];
    largest = splat(0x1p-100F);
    UNROLLED_FOR (int i = 0; i < PAGE_VECTORS; i++) {
        const vfloat power = power_of_two(shifted[i], false);
        total += power;
        work->scores[t][i] = power * load_float(work->page->value_scale + i * LANES);
        largest = max_float(work->scores[t][i], largest);
    }
    work->totals[t] = total;
    return largest;
}

INLINE void round_weights(page_work *work, int t, vfloat largest, int bits) {
    const float top = bits == 8 ? 255 : LARGEST_WEIGHT, most = max_of_lanes(largest)[0];
    const float factor = top / most;
    work->weight_scale[t] = most * (1 / top);
    UNROLLED_FOR (int i = 0; i < PAGE_VECTORS * bits / 32; i++) {
        vint rounded[4];
        UNROLLED_FOR (int j = 0; j < 32 / bits; j++)
            rounded[j] = round_to_int(work->scores[t][i * 32 / bits + j] * factor);
        work->weights[t][i] =
            bits == 8 ? narrow_to_bytes(rounded, false) : narrow_to_shorts(rounded[0], rounded[1]);
    }
}

static void weigh(page_work *work, int queries) {
    vfloat largest[PATCH_QUERIES];
    for (int t = 0; t < queries; t++)
        largest[t] = exponentiate(work, t);
    for (int t = 0; t < queries; t++)
        if (work->head->value_bits == 8)
            round_weights(work, t, largest[t], 8);
        else
            round_weights(work, t, largest[t], 16);
}

INLINE void add_strip(page_work *work, int queries, int bits, int first, int vectors) {
    vint sums[PATCH_QUERIES][PATCH_VECTORS] = {0};
    multiply(work,
             (product){queries, vectors, bits, true,
                       work->values + strip_start(bits, first) + first % STRIP_WORDS,
                       strip_stride(work->head, first), value_steps(bits),
                       (const uint8_t *)work->weights, sizeof work->weights[0]},
             sums);
    UNROLLED_FOR (int t = 0; t < queries; t++) {
        float *out = partial_at(work, t)->sum + first;
        const vfloat scale = splat(work->weight_scale[t]);
        UNROLLED_FOR (int r = 0; r < vectors; r++)
            store_float(out + r * LANES,
                        multiply_add(to_float(sums[t][r]), scale, load_float(out + r * LANES)));
    }
}

INLINE void add_values(page_work *work, int queries, int bits) {
    const int size = work->head->padded_values;
    int first = 0;
    ROLLED_FOR (; first + PATCH_VECTORS * LANES <= size; first += PATCH_VECTORS * LANES)
        add_strip(work, queries, bits, first, PATCH_VECTORS);
    if (PATCH_VECTORS * LANES > VALUE_PADDING && first < size)
        add_strip(work, queries, bits, first, MIN(VALUE_PADDING / LANES, PATCH_VECTORS));
}

#define DEFINE_PATCH(queries)                                                                      \
    static void attend_##queries(page_work *work) {                                                \
        if (work->head->key_bits == 8)                                                             \
            score(work, queries, 8);                                                               \
        else                                                                                       \
            score(work, queries, 16);                                                              \
        weigh(work, queries);                                                                      \
        if (work->head->value_bits == 8)                                                           \
            add_values(work, queries, 8);                                                          \
        else                                                                                       \
            add_values(work, queries, 16);                                                         \
    }
DEFINE_PATCH(1)
DEFINE_PATCH(2)
DEFINE_PATCH(3)
DEFINE_PATCH(4)
DEFINE_PATCH(5)
DEFINE_PATCH(6)

/* A latent page keeps only its keys; this lays their first dimensions out as values. */
static void keys_to_values(const head_layout *head, const page_head *page, int32_t *values) {
    for (int first = 0; first < head->padded_values; first += LANES)
        for (int position = 0; position < PAGE_TOKENS; position += 2 * LANES) {
            vint square[LANES];
            UNROLLED_FOR (int i = 0; i < LANES; i += 2) {
                const int32_t *words =
                    page->keys[MIN((first + i) / 2, head->key_steps - 1)] + position;
                const vint a = load_int(words), b = load_int(words + LANES);
                const vint even = even_lanes(a, b);
                const vint odd = odd_lanes(a, b);
                square[i] = (even & 0xffff) | shift_up(odd, 16);
                square[i + 1] = shift_down(even, 16) | (odd & ~0xffff);
            }
            transpose(square);
            UNROLLED_FOR (int i = 0; i < LANES; i++)
                store_int(values + strip_start(16, first) + first % STRIP_WORDS +
                              (position / 2 + i) * strip_stride(head, first),
                          square[i]);
        }
}

static void attend_page(const attend_call *call, page_work *work) {
    static void (*const by_count[PATCH_QUERIES])(page_work *) = {attend_1, attend_2, attend_3,
                                                                 attend_4, attend_5, attend_6};
    const head_layout *head = call->head;
    work->queries = call->queries;
    int first = 0, end = call->query_count;
    while (first < end && query_at(work, first)->last < work->position)
        first++;
    while (first < end && query_at(work, end - 1)->first >= work->position + PAGE_TOKENS)
        end--;
    int patches = DIV_UP(end - first, PATCH_QUERIES);
    const int steps = PAGE_VECTORS / PATCH_VECTORS * head->key_steps +
                      head->padded_values / (PATCH_VECTORS * LANES) * value_steps(head->value_bits);
    work->asked = 0;
    work->ask_step =
        MIN(DIV_UP(head->bytes, (size_t)MAX(patches * steps, 1)), PATCH_VECTORS * VECTOR_BYTES);
    for (int count; first < end; first += count, patches--) {
        count = DIV_UP(end - first, patches);
        work->queries = call->queries + first * query_bytes(head);
        work->partials = call->partials + first * partial_bytes(head);
        work->totals = (vfloat *)call->scratch + first;
        by_count[count - 1](work);
    }
}

static void attend(const attend_call *call) {
    const head_layout *head = call->head;
    const unsigned mode = flush_subnormals();
    vfloat *totals = call->scratch;
    int32_t *latent_values = (int32_t *)(totals + call->query_count);
    page_work work;
    work.head = head;
    work.partials = call->partials;
    memset(call->partials, 0, call->query_count * partial_bytes(head));
    for (int i = 0; i < call->query_count; i++) {
        partial_at(&work, i)->shift = NO_SHIFT;
        totals[i] = (vfloat){0};
    }
    for (int index = call->first_page; index < call->end_page; index++) {
        const uint8_t *page = call->head_in_page_zero + call->pages[index] * call->page_bytes;
        work.page = (const page_head *)page;
        work.values = head->latent ? latent_values : (const int32_t *)(page + head->values_at);
        work.position = index * PAGE_TOKENS;
        work.next_page = call->head_in_page_zero +
                         call->pages[MIN(index + 1, call->last_page)] * call->page_bytes;
        if (head->latent)
            keys_to_values(head, work.page, latent_values);
        attend_page(call, &work);
    }
    work.partials = call->partials;
    for (int i = 0; i < call->query_count; i++)
        partial_at(&work, i)->total = sum_of_lanes(totals[i]);
    restore_subnormals(mode);
}

/* Merging a part that saw nothing changes no bit. */
static void merge(const head_layout *head, partial_result *into, const partial_result *part) {
    const bool rises = part->shift > into->shift;
    const float gap = fabsf(part->shift - into->shift), lower = gap > 100 ? 0 : exp2f(-gap);
    const float own = rises ? lower : 1, other = rises ? 1 : lower;
    into->shift = rises ? part->shift : into->shift;
    into->total = into->total * own + part->total * other;
    for (int at = 0; at < head->padded_values; at += LANES)
        store_float(into->sum + at,
                    load_float(into->sum + at) * own + load_float(part->sum + at) * other);
}

void LEVELED(fill_attend)(cpu_kernels *kernels) {
    kernels->attend = attend;
    kernels->merge = merge;
}
