// Norms and turns heads, and lays out the cache.
//
// A page holds each head's keys and then its values as halves, in vectors of eight. Keys are rows
// of channels and values rows of positions, and the vectors of eight rows are interleaved as in a
// tile of weights. Values have their positions in the order that tiles.glsl multiplies them in.

const uint KEY_PADDED = ROUND_UP(KEY_SIZE, HEAD_PADDING),
           VALUE_PADDED = ROUND_UP(VALUE_SIZE, HEAD_PADDING);
const uint VALUES_START = PAGE_POSITIONS * KEY_PADDED * 2;
const uint HEAD_BYTES = VALUES_START + PAGE_POSITIONS * VALUE_PADDED * 2;
const uint HEADS = KV_HEADS * HEAD_GROUP;
// Offsets in `parameters`.
const uint LOW_TURNS = 0, HIGH_TURNS = KEY_PADDED, Q_WEIGHTS = 2 * KEY_PADDED,
           K_WEIGHTS = 3 * KEY_PADDED;
const uint V_WEIGHTS = 4 * KEY_PADDED, SINKS = V_WEIGHTS + VALUE_PADDED;
const uint PARTIAL_FLOATS = VALUE_PADDED + 4; // sums, then their reference and total
const float LOG2_E = 1.44269504;

layout(buffer_reference, std430, buffer_reference_align = 8) nonprivate buffer CachePairs {
    uvec2 at[];
};
layout(buffer_reference, std430, buffer_reference_align = 2) nonprivate buffer CacheShorts {
    uint16_t at[];
};
SOURCE(Pages, page_place, 16);

// The vector that holds columns 8 * vector onwards of a row.
uint cache_vector(uint row, uint vector, uint columns) {
    return (row / 8 * (columns / 8) + vector) * 8 + row % 8;
}

page_place find_page(uint sequence, uint page) {
    return Pages(args.pages).at[sequence * args.table_stride + page];
}

address head_in_page(page_place page, uint head) {
    return page.slab +
           (page.count * args.cache_offset + (page.index * KV_HEADS + head) * HEAD_BYTES);
}

float sink_of(uint head) {
    return Floats(args.parameters).at[SINKS + head] * LOG2_E;
}

struct Head {
    address x;
    uint size, norm_width, weights, position;
    bool turns;
    float divisor;
};

// With ALIGNED, the indexes follow each other from a multiple of four.
uvec4 gather(address base, uvec4 indexes) {
    if (ALIGNED)
        return Vectors(base).at[indexes.x / 4];
    uvec4 words;
    UNROLL(i, 4)
        words[i] = Words(base).at[indexes[i]];
    return words;
}

vec4 normed(Head head, uvec4 channels, vec4 values) {
    if (head.norm_width == 0)
        return values;
    const vec4 weights =
        uintBitsToFloat(gather(float_address(args.parameters, head.weights), channels));
    return mix(values, values * weights * head.divisor, lessThan(channels, uvec4(head.norm_width)));
}

vec4 head_values(Head head, uvec4 channels, bool norms) {
    const vec4 values = uintBitsToFloat(gather(head.x, min(channels, head.size - 1)));
    return norms ? normed(head, channels, values) : values;
}

vec4 turned(Head head, uvec4 channels, bool norms_first) {
    const vec4 own = head_values(head, channels, norms_first);
    if (!head.turns || ROPE_PAIRS == 0)
        return own;
    const uvec4 places = (channels - ROPE_OFFSET) % (2 * ROPE_PAIRS);
    const uvec4 partners =
        ROPE_OFFSET + (ROPE_ADJACENT ? places ^ 1 : (places + ROPE_PAIRS) % (2 * ROPE_PAIRS));
    const vec4 others =
        ROPE_ADJACENT && ALIGNED ? own.yxwz : head_values(head, partners, norms_first);

    // Whole turns overflow away, so the angle is as exact at any position.
    uvec4 carries, unused;
    umulExtended(uvec4(head.position), gather(float_address(args.parameters, LOW_TURNS), channels),
                 carries, unused);
    const uvec4 turns =
        head.position * gather(float_address(args.parameters, HIGH_TURNS), channels) + carries;
    const vec4 angles = vec4(ivec4(turns)) * 1.4629180793e-9;
    return mix(own, (own * cos(angles) + others * sin(angles)) * args.magnitude,
               lessThan(channels - ROPE_OFFSET, uvec4(2 * ROPE_PAIRS)));
}

// CLUSTER lanes take a head between them, four channels at a time.
#define EACH_QUAD(quad, size)                                                                      \
    [[unroll]] for (uint round = 0, quad = LANE % CLUSTER; round < DIV_UP(size, 4 * CLUSTER);      \
                    round++, quad += CLUSTER)                                                      \
        if ((size) % (4 * CLUSTER) == 0 || 4 * quad < (size))

uvec4 channels_of(uint quad) {
    return 4 * quad + uvec4(0, 1, 2, 3);
}

Head open_head(address x, uint size, uint norm_width, uint weights, float epsilon, uint position,
               bool turns) {
    Head head = Head(x, size, norm_width, weights, position, turns, 1);
    if (norm_width == 0)
        return head;
    float squares = 0;
    EACH_QUAD(quad, norm_width) {
        const uvec4 channels = channels_of(quad);
        const vec4 values =
            NORM_AFTER_ROPE ? turned(head, channels, false) : head_values(head, channels, false);
        squares += dot(values, values * vec4(lessThan(channels, uvec4(norm_width))));
    }
    head.divisor = inversesqrt(cluster_sum(squares, CLUSTER) / norm_width + epsilon);
    return head;
}

// Zero past the head's end.
vec4 head_quad(Head head, uint quad) {
    const uvec4 channels = channels_of(quad);
    const vec4 values = turned(head, channels, !NORM_AFTER_ROPE);
    return mix(vec4(0), NORM_AFTER_ROPE ? normed(head, channels, values) : values,
               lessThan(channels, uvec4(head.size)));
}

// Whatever a page once held must stay finite, since later sequences multiply it by zero.
uvec2 finite_halves(vec4 values) {
    values = mix(clamp(values, -65504, 65504), vec4(0), isnan(values));
    return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
}

Head open_key(uint row, uint head, uint position) {
    return open_head(float_address(args.k, row * args.k_stride + head * KEY_SIZE), KEY_SIZE, K_NORM,
                     K_WEIGHTS, args.k_epsilon, position, true);
}

void append_key(uint sequence, uint row, uint head, uint position) {
    CachePairs keys =
        CachePairs(head_in_page(find_page(sequence, position / PAGE_POSITIONS), head));
    const Head key = open_key(row, head, position);
    EACH_QUAD(quad, KEY_PADDED)
        keys.at[cache_vector(position % PAGE_POSITIONS, quad / 2, KEY_PADDED) * 2 + quad % 2] =
            finite_halves(head_quad(key, quad));
}

void append_value(uint sequence, uint row, uint head, uint position) {
    CacheShorts values = CacheShorts(
        head_in_page(find_page(sequence, position / PAGE_POSITIONS), head) + VALUES_START);
    const Head value =
        LATENT ? open_key(row, head, position)
               : open_head(float_address(args.v, row * args.v_stride + head * VALUE_SIZE),
                           VALUE_SIZE, V_NORM, V_WEIGHTS, args.v_epsilon, position, false);
    const uint column = 2 * pair_at_place(position % PAGE_POSITIONS / 2, 4) + position % 2;
    EACH_QUAD(quad, VALUE_PADDED) {
        const uvec2 halves = finite_halves(head_quad(value, quad));
        UNROLL(i, 4)
            values.at[cache_vector(4 * quad + i, column / 8, PAGE_POSITIONS) * 8 + column % 8] =
                uint16_t(halves[i / 2] >> i % 2 * 16);
    }
}

uint partial_start(uint sequence, uint token, uint head, uint split) {
    return (((sequence * args.most_rows + token) * HEADS + head) * args.splits + split) *
           PARTIAL_FLOATS;
}
