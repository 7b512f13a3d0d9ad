// Reads and decodes groups of 32 weights, in the layout that formats.h describes.

const uint GROUPS = DIV_UP(COLUMNS, GROUP_WEIGHTS);
const uint SLOTS = GROUPS * TILE_ROWS;
const uint PAIR_START = WIDE_PLANES * 16 * SLOTS;
const uint WORD_START = PAIR_START + (PAIR_PLANE ? 8 * SLOTS : 0);
const uint HEADER_START = WORD_START + (WORD_PLANE ? 4 * SLOTS : 0);
const uint SHORT_START = HEADER_START + HEADER_BYTES * SLOTS / BLOCK_GROUPS;
const uint BYTE_START = SHORT_START + (CODE_BYTES & 2) * SLOTS;

const bool FLOAT_WEIGHTS = DECODER >= DECODER_F8;
const bool SIGNED_CODES = DECODER >= DECODER_BYTES;
const bool HAS_OFFSET = HEADER_BYTES >= 4;
const uint EACH_BYTE = 0x01010101;

// Drivers drop the members that a format does not use.
struct Group {
    uvec4 wide[8];
    uvec2 pair, header;
    uint word, code_short, code_bytes, slot;
};

shared uint levels[16];

// Once, by all threads, before anything is decoded.
void load_levels() {
    if (DECODER != DECODER_LEVELS)
        return;
    for (uint i = THREAD; i < 16; i += THREADS)
        levels[i] = Words(args.codebook).at[i];
    barrier();
}

address tile_address(uint tile) {
    return args.weights + uint64_t(tile) * TILE_BYTES;
}

Group fetch_group(address tile, uint row, uint index) {
    const uint slot = index * TILE_ROWS + row, block = index / BLOCK_GROUPS * TILE_ROWS + row;
    Group group;
    UNROLL(i, 8)
        if (i < WIDE_PLANES)
            group.wide[i] = Vectors(tile + i * 16 * SLOTS).at[slot];
    group.pair = PAIR_PLANE ? WordPairs(tile + PAIR_START).at[slot] : uvec2(0);
    group.word = WORD_PLANE ? Words(tile + WORD_START).at[slot] : 0;
    group.header = HEADER_BYTES == 8   ? WordPairs(tile + HEADER_START).at[block]
                   : HEADER_BYTES == 4 ? uvec2(Words(tile + HEADER_START).at[block], 0)
                   : HEADER_BYTES == 2 ? uvec2(uint(Shorts(tile + HEADER_START).at[block]), 0)
                                       : uvec2(0);
    group.code_short = CODE_BYTES >= 2 ? uint(Shorts(tile + SHORT_START).at[slot]) : 0;
    group.code_bytes = CODE_BYTES % 2 == 1 ? uint(Shorts(tile + BYTE_START).at[slot / 2]) : 0;
    group.slot = slot;
    return group;
}

// Apart from fetching, which must not wait for what it reads.
uint group_code(Group group) {
    return group.code_short | (group.code_bytes >> group.slot % 2 * 8 & 0xff)
                                  << (CODE_BYTES & 2) * 8;
}

uint field(uint bits, uint first, uint count) {
    return bits >> first & ((1u << count) - 1);
}

float signed_byte(uint bits, uint index) {
    return float(bitfieldExtract(int(bits), int(8 * index), 8));
}

// Bytes 0 and 2 as FP8 numbers, over 256.
uint fp8_to_halves(uint bytes) {
    return (bytes & 0x007f007f) << 7 | (bytes & 0x00800080) << 8;
}

// The scales of the group's two halves, then their offsets:
// weight = scale * (code - ZERO) - offset.
vec4 group_scales(Group group) {
    const uint code = group_code(group);
    vec4 factors = vec4(1);
    if (FLOAT_WEIGHTS)
        return vec4(1, 1, 0, 0);
    if (SCALES == SCALES_EXPONENT)
        return vec4(vec2(0.5 * uintBitsToFloat(code << 23)), 0, 0);
    if (SCALES == SCALES_FP8)
        return vec4(128 * unpackHalf2x16(fp8_to_halves(code & 0x7f | (code & 0x7f00) << 8)), 0, 0);
    if (SCALES == SCALES_SIGNED)
        factors.xy = vec2(signed_byte(code, 0), signed_byte(code, HALF_GROUPS ? 1 : 0));
    else if (SCALES == SCALES_OFFSET)
        factors = vec2(code & 63,
                       code >> 6 | field(group.header.y, group.slot / TILE_ROWS % 8 * 4, 4) << 2)
                      .xxyy;
    else if (SCALES == SCALES_NIBBLES)
        factors = vec4(uvec4(code) >> uvec4(0, 8, 4, 12) & 15);
    else if (SCALES == SCALES_ODD)
        factors.xy = 2 * vec2(code & 15, field(code, HALF_GROUPS ? 4 : 0, 4)) + 1;
    else if (DECODER == DECODER_IQ1_S)
        factors.xy = vec2(2 * field(code, 12, 3) + 1);
    else if (SCALES == SCALES_INSIDE)
        factors.xy = vec2(2 * ((WORD_PLANE ? group.word : group.pair.y) >> 28) + 1);
    const float unit = DECODER == DECODER_IQ3_XXS                         ? 0.25
                       : SCALES >= SCALES_ODD && DECODER != DECODER_IQ3_S ? 0.125
                                                                          : 1;
    const vec2 header = unpackHalf2x16(group.header.x);
    return vec4(header.x * unit * factors.xy, HAS_OFFSET ? header.y * factors.zw : vec2(0));
}

// No magnitude is 0, so negating one carries nothing into the next.
uint apply_signs(uint magnitudes, uint signs, uint index) {
    const uint negative = field(signs, index % 2 * 4, 4) * 0x00204081 & EACH_BYTE;
    return (magnitudes ^ negative * 0xff) + negative;
}

// Seven signs are stored; the eighth makes the number of negative weights even.
uint even_signs(uint bits, uint first) {
    const uint stored = field(bits, first, 7);
    return stored | uint(bitCount(stored)) << 7;
}

uint grid_half(uint entry, uint index) {
    return WordPairs(args.codebook).at[entry][index % 2];
}

uint grid_codes(Group group, uint index) {
    const uint eighth = index / 2, code = group_code(group);
    if (DECODER == DECODER_IQ2_XXS)
        return apply_signs(grid_half(field(group.pair.x, 8 * eighth, 8), index),
                           even_signs(group.pair.y, 7 * eighth), index);
    if (DECODER == DECODER_IQ2_XS) {
        const uint bits = group.pair[eighth / 2] >> eighth % 2 * 16;
        return apply_signs(grid_half(bits & 511, index), even_signs(bits, 9), index);
    }
    if (DECODER == DECODER_IQ2_S) {
        const uint entry = field(group.pair.x, 8 * eighth, 8) | field(code, 8 + 2 * eighth, 2) << 8;
        return apply_signs(grid_half(entry, index), group.pair.y >> 8 * eighth, index);
    }
    if (DECODER == DECODER_IQ3_XXS || DECODER == DECODER_IQ3_S) {
        const uint entry =
            field(group.pair[index / 4], index % 4 * 8, 8) | field(code, 8 + index, 1) << 8;
        return apply_signs(Words(args.codebook).at[entry],
                           DECODER == DECODER_IQ3_S ? group.word >> 8 * eighth
                                                    : even_signs(group.word, 7 * eighth),
                           index);
    }
    const uint high = field(code, DECODER == DECODER_IQ1_S ? 3 * eighth : 8 + 4 * eighth, 3);
    const uint down = field(code, DECODER == DECODER_IQ1_S ? 15 : 11 + 4 * eighth, 1);
    return grid_half(field(group.word, 8 * eighth, 8) | high << 8, index) +
           (1 - down) * 2 * EACH_BYTE;
}

// The codes of weights 4 * index to 4 * index + 3, a byte each.
uint group_codes(Group group, uint index) {
    if (DECODER == DECODER_BYTES)
        return group.wide[index / 4][index % 4];
    if (DECODER != DECODER_BITS && DECODER != DECODER_LEVELS)
        return grid_codes(group, index);
    const uint pair_shift = 4 * WIDE_PLANES;
    const uint word_shift = WIDE_PLANES > 0 ? 4 : PAIR_PLANE ? 2 : 1;
    uint codes = WIDE_PLANES > 0 ? group.wide[0][index / 2] >> index % 2 * 4 & 15 * EACH_BYTE : 0;
    if (PAIR_PLANE) {
        const uint bits = group.pair[index / 4], at = index % 4 * 2;
        codes |= (at > pair_shift ? bits >> at - pair_shift : bits << pair_shift - at) &
                 3 * EACH_BYTE << pair_shift;
    }
    if (WORD_PLANE)
        codes |= (index > word_shift ? group.word >> index - word_shift
                                     : group.word << word_shift - index) &
                 EACH_BYTE << word_shift;
    if (DECODER == DECODER_LEVELS)
        return levels[codes & 15] | levels[field(codes, 8, 4)] << 8 |
               levels[field(codes, 16, 4)] << 16 | levels[codes >> 24] << 24;
    return codes;
}

// The same less ZERO, as signed bytes.
uint centred_codes(Group group, uint index) {
    const uint codes = group_codes(group, index);
    return ZERO > 0 ? (codes + (128 - ZERO) * EACH_BYTE) ^ 128 * EACH_BYTE : codes;
}

uvec2 two_words(Group group, uint index) {
    return index % 2 == 0 ? group.wide[index / 2].xy : group.wide[index / 2].zw;
}

// Weights 4 * index to 4 * index + 3.
vec4 group_floats(Group group, vec4 scales, uint index) {
    if (DECODER == DECODER_F32)
        return uintBitsToFloat(group.wide[index]);
    if (DECODER == DECODER_BF16)
        return uintBitsToFloat(two_words(group, index).xxyy << uvec4(16, 0, 16, 0) & 0xffff0000u);
    if (DECODER == DECODER_F16)
        return vec4(unpackHalf2x16(two_words(group, index).x),
                    unpackHalf2x16(two_words(group, index).y));
    if (DECODER == DECODER_F8) {
        const uint bytes = group.wide[index / 4][index % 4];
        return 256 *
               vec4(unpackHalf2x16(fp8_to_halves(bytes)), unpackHalf2x16(fp8_to_halves(bytes >> 8)))
                   .xzyw;
    }
    const uint codes = centred_codes(group, index);
    vec4 weights;
    UNROLL(i, 4)
        weights[i] = signed_byte(codes, i) * scales[index / 4] - scales[2 + index / 4];
    return weights;
}

#if defined(MATRIX) && !defined(INT8)
// The same times `gain`, which `scales` already holds, as two pairs of halves: weights 0 and 2, and
// weights 1 and 3.
uvec2 group_halves(Group group, f16vec4 scales, float gain, uint index) {
    if (DECODER == DECODER_F16) {
        const uvec2 words = two_words(group, index);
        return uvec2(words.x & 0xffff | words.y << 16, words.x >> 16 | words.y & 0xffff0000u);
    }
    if (FLOAT_WEIGHTS) {
        const vec4 weights = group_floats(group, vec4(0), index) * gain;
        return uvec2(packHalf2x16(weights.xz), packHalf2x16(weights.yw));
    }
    // A byte under the exponent of 1024 is that much more than 1024.
    const uint codes = group_codes(group, index) ^ (SIGNED_CODES ? 128 * EACH_BYTE : 0);
    const f16vec2 zero = f16vec2(float(1024 + (SIGNED_CODES ? 128 : ZERO)));
    const f16vec2 scale = f16vec2(scales[index / 4]), offset = f16vec2(scales[2 + index / 4]);
    uvec2 pairs;
    UNROLL(i, 2) {
        precise f16vec2 exact = unpackFloat2x16(codes >> 8 * i & 0x00ff00ff | 0x64006400) - zero;
        pairs[i] = packFloat2x16(HAS_OFFSET ? fma(exact, scale, -offset) : exact * scale);
    }
    return pairs;
}
#endif
