// Flash attention. A workgroup takes TOKEN_TILES tiles of the queries that share a KV head through
// one split of the context, a block of keys at a time. Its subgroups divide the block's keys among
// them for the scores, and the values' channels for the sums, so the cache is read once, straight
// into registers, and only the queries and the softmax's weights pass through shared memory.
//
// Scores are powers of two, relative to a reference for each query. The reference moves only when a
// weight would no longer fit a half, so that most blocks need no maximum and no rescaling.
#version 460
#define ARGUMENTS attention_arguments
#include "common.glsl"
#include "tiles.glsl"
#include "heads.glsl"

const float PEAK_SCORE = 6, SCORE_LIMIT = 13;

const uint QUERIES = TOKEN_TILES * TILE_M;
const uint KEY_TILES = ROW_TILES, BLOCK = SUBGROUPS * KEY_TILES * TILE_N;
const uint VALUE_TILES = DIV_UP(VALUE_PADDED, SUBGROUPS *TILE_N), TILES = KEY_TILES + VALUE_TILES;
const uint PARTS = MAX(THREADS / QUERIES, 1); // threads that add up one query's weights

// A chunk is the columns that a subgroup multiplies after each lane has read CHUNK_VECTORS.
#ifdef MATRIX
const uint VECTOR_NUMBERS = 8, CHUNK_VECTORS = MAX(LANE_WORDS / 4, 1);
#else
const uint VECTOR_NUMBERS = 4, CHUNK_VECTORS = BUFFERS;
#endif
const uint CHUNK = 8 * CHUNK_VECTORS * SHARES;
const uint KEY_CHUNKS = MAX(KEY_PADDED / CHUNK, 1), VALUE_CHUNKS = MAX(BLOCK / CHUNK, 1);
const uint SLOTS = PREFETCH ? MAX(KEY_CHUNKS, VALUE_CHUNKS) : 2; // chunks in registers
const uint QUERY_STRIDE = KEY_PADDED / VECTOR_NUMBERS | 1,
           WEIGHT_STRIDE = BLOCK / VECTOR_NUMBERS | 1;
const uint WEIGHTS_START = QUERIES * QUERY_STRIDE;

layout(buffer_reference, std430, buffer_reference_align = 16) nonprivate buffer CacheVectors {
    uvec4 at[];
};

shared uvec4 staged[WEIGHTS_START + QUERIES * WEIGHT_STRIDE];
shared float references[QUERIES], shifts[QUERIES], factors[QUERIES], totals[THREADS];
shared uint peaks[QUERIES], unsettled_block;
shared uint positions[QUERIES], starts[QUERIES]; // here, or compilers keep them all in registers

sequence_info info;
uint sequence, split, kv_head, first_query, query_count;
// The blocks whose keys and values are being fetched. Lane i has this head's address in their page
// i.
uint key_block, value_block;
uvec2 key_block_pages, value_block_pages;
address key_pages[KEY_TILES * LANE_ROWS];
uvec4 held[SLOTS * TILES * LANE_ROWS * CHUNK_VECTORS];
SumTile sums[TOKEN_TILES * TILES]; // for each tile of queries: scores, then sums of values
float total;

#define EACH_CELL(query, cell, t)                                                                  \
    UNROLL(t, TOKEN_TILES)                                                                         \
        UNROLL(cell, CELLS)                                                                        \
            for (uint query = t * TILE_M + cell_input(cell), once = 0; once < 1; once++)

uint position_of(uint query) {
    return info.position + (first_query + query) / HEAD_GROUP;
}

uint first_visible(uint position) {
    return args.window > 0 && position >= args.window ? position + 1 - args.window : 0;
}

// Pages that no query sees may be gone, so a neighbour stands in for them.
page_place fetch_pages(uint block) {
    const uint page = clamp(block * (BLOCK / PAGE_POSITIONS) + LANE,
                            first_visible(position_of(0)) / PAGE_POSITIONS,
                            position_of(query_count - 1) / PAGE_POSITIONS);
    return find_page(sequence, page);
}

address page_of(uvec2 pages, uint key) {
    return packUint2x32(subgroupShuffle(pages, key / PAGE_POSITIONS));
}

uint own_key(uint index) {
    return gl_SubgroupID * KEY_TILES * TILE_N + lane_row(index);
}

// One core reads slowly, so where a short context is all the work, the last key stands in for the
// masked ones after it.
uint needed_key(uint key, uint block) {
    return SHALLOW ? min(key, position_of(query_count - 1) - block * BLOCK) : key;
}

void enter_block(page_place pages, uint block) {
    key_block = block;
    key_block_pages = unpackUint2x32(head_in_page(pages, kv_head));
    UNROLL(i, KEY_TILES * LANE_ROWS) {
        const uint key = needed_key(own_key(i), block);
        key_pages[i] = page_of(key_block_pages, key) +
                       16 * cache_vector(key % PAGE_POSITIONS, SHARE, KEY_PADDED);
    }
}

uint held_at(uint slot, uint row, uint vector) {
    return (slot * TILES * LANE_ROWS + row) * CHUNK_VECTORS + vector;
}

void fetch_chunk(bool values, uint chunk, uint slot) {
    if (!values) {
        UNROLL(i, KEY_TILES * LANE_ROWS)
            UNROLL(v, CHUNK_VECTORS)
                held[held_at(slot, i, v)] =
                    CacheVectors(key_pages[i]).at[(chunk * CHUNK_VECTORS + v) * SHARES * 8];
        return;
    }
    const uint first_key = needed_key(chunk * CHUNK, value_block) / CHUNK * CHUNK;
    const address page =
        page_of(value_block_pages, first_key / PAGE_POSITIONS * PAGE_POSITIONS) + VALUES_START;
    UNROLL(i, VALUE_TILES * LANE_ROWS) {
        const uint channel =
            min(gl_SubgroupID * VALUE_TILES * TILE_N + lane_row(i), VALUE_PADDED - 1);
        CacheVectors row = CacheVectors(page + 16 * cache_vector(channel, SHARE, PAGE_POSITIONS));
        UNROLL(v, CHUNK_VECTORS)
            held[held_at(slot, KEY_TILES * LANE_ROWS + i, v)] =
                row.at[(first_key % PAGE_POSITIONS / 8 + v * SHARES) * 8];
    }
}

void multiply_chunk(bool values, uint chunk, uint slot) {
    const uint first_tile = values ? KEY_TILES : 0, tile_count = values ? VALUE_TILES : KEY_TILES;
    const uint stride = values ? WEIGHT_STRIDE : QUERY_STRIDE;
    const uint first = (values ? WEIGHTS_START : 0) + chunk * CHUNK / VECTOR_NUMBERS;
#ifdef MATRIX
    UNROLL(part, 4 * CHUNK_VECTORS / LANE_WORDS) {
        RowTile rows[TILES];
        UNROLL(tile, tile_count) {
            UNROLL(row, LANE_ROWS)
                UNROLL(i, LANE_WORDS) {
                    const uint word = part * LANE_WORDS + i;
                    operand_words[row * LANE_WORDS + i] =
                        held[held_at(slot, (first_tile + tile) * LANE_ROWS + row, word / 4)]
                            [word % 4];
                }
            rows[tile] = tile_of_operand_words();
        }
        UNROLL(t, TOKEN_TILES) {
            InputTile inputs;
            coopMatLoad(inputs, staged, first + t * TILE_M * stride + part * STEP_VECTORS, stride,
                        ROW_MAJOR);
            UNROLL(tile, tile_count)
                sums[t * TILES + first_tile + tile] =
                    coopMatMulAdd(inputs, rows[tile], sums[t * TILES + first_tile + tile]);
        }
    }
#else
    UNROLL(part, 2 * CHUNK_VECTORS) {
        vec4 rows[TILES];
        UNROLL(tile, tile_count) {
            const uvec4 words = held[held_at(slot, first_tile + tile, part / 2)];
            rows[tile] =
                vec4(unpackHalf2x16(words[part % 2 * 2]), unpackHalf2x16(words[part % 2 * 2 + 1]));
        }
        UNROLL(query, QUERIES) {
            const vec4 quad = uintBitsToFloat(staged[first + query * stride + part]);
            UNROLL(tile, tile_count)
                UNROLL(i, 4)
                    sums[query / 4 * TILES + first_tile + tile][query % 4] +=
                        rows[tile][i] * quad[i];
        }
    }
#endif
}

// With PREFETCH all of a block's keys or values wait in registers; without, one chunk does.
void start_fetching(bool values) {
    UNROLL(chunk, !PREFETCH ? 1 : values ? VALUE_CHUNKS : KEY_CHUNKS)
        fetch_chunk(values, chunk, chunk);
}

void multiply(bool values) {
    const uint chunks = values ? VALUE_CHUNKS : KEY_CHUNKS;
    if (PREFETCH) {
        UNROLL(chunk, chunks)
            multiply_chunk(values, chunk, chunk);
        return;
    }
    [[dont_unroll]] for (uint chunk = 0; chunk < chunks; chunk++) {
        UNROLL(i, (values ? VALUE_TILES : KEY_TILES) * LANE_ROWS)
            UNROLL(v, CHUNK_VECTORS) {
                const uint row = (values ? KEY_TILES * LANE_ROWS : 0) + i;
                held[held_at(1, row, v)] = held[held_at(0, row, v)];
            }
        fetch_chunk(values, min(chunk + 1, chunks - 1), 0);
        multiply_chunk(values, chunk, 1);
    }
}

void stage_queries() {
    for (uint i = query_count * QUERY_STRIDE + THREAD; i < WEIGHTS_START; i += THREADS)
        staged[i] = uvec4(0);
    for (uint query = THREAD / CLUSTER; query < query_count; query += THREADS / CLUSTER) {
        const uint position = position_of(query), row = info.first_row + position - info.position;
        const uint head = kv_head * HEAD_GROUP + (first_query + query) % HEAD_GROUP;
        Head q = open_head(float_address(args.q, row * args.q_stride + head * KEY_SIZE), KEY_SIZE,
                           Q_NORM, Q_WEIGHTS, args.q_epsilon, position, true);
        float scale = args.scale * LOG2_E;
        if (args.growth_period > 0)
            scale *= 1 + args.growth * log(1 + position / args.growth_period);
        EACH_QUAD(quad, KEY_PADDED) {
            const vec4 values = head_quad(q, quad) * scale;
#ifdef MATRIX
            UNROLL(i, 2) {
                const uint place = place_of_pair(2 * quad + i, 4);
                staged[query * QUERY_STRIDE + place / 4][place % 4] =
                    packHalf2x16(i == 0 ? values.xy : values.zw);
            }
#else
            staged[query * QUERY_STRIDE + quad] = floatBitsToUint(values);
#endif
        }
    }
}

void mask_scores(uint block) {
    const uint start = block * BLOCK;
    if (start + BLOCK <= position_of(0) + 1 && start >= first_visible(position_of(query_count - 1)))
        return;
    EACH_CELL(query, cell, t) {
        const uint position = positions[query], oldest = first_visible(position);
        UNROLL(tile, KEY_TILES) {
            const uint key = start + (gl_SubgroupID * KEY_TILES + tile) * TILE_N + cell_row(cell);
            sums[t * TILES + tile][cell] =
                key - oldest > position - oldest ? LOWEST : sums[t * TILES + tile][cell];
        }
    }
}

float peak_of(uint t, uint cell) {
    float peak = sums[t * TILES][cell];
    UNROLL(tile, KEY_TILES)
        peak = max(peak, sums[t * TILES + tile][cell]);
    return peak;
}

// Thread i owns query i, which is `settled` once it has seen a key.
void move_references(inout bool settled) {
    EACH_CELL(query, cell, t)
        if (positions[query] != ~0u)
            atomicMax(peaks[query], key_of(peak_of(t, cell)), gl_ScopeWorkgroup, 0, 0);
    barrier();
    if (THREAD < QUERIES) {
        const float peak = value_of(peaks[THREAD]);
        const bool seen = peak > LOWEST / 2;
        const float shift = settled ? max(peak - PEAK_SCORE, 0) : seen ? peak - PEAK_SCORE : 0;
        peaks[THREAD] = key_of(LOWEST);
        references[THREAD] += shift;
        shifts[THREAD] = shift;
        factors[THREAD] = settled ? exp2(-shift) : 1;
        settled = settled || seen;
    }
    barrier();
    total *= factors[THREAD % QUERIES];
    EACH_CELL(query, cell, t) {
        UNROLL(tile, KEY_TILES)
            sums[t * TILES + tile][cell] -= shifts[query];
        UNROLL(tile, VALUE_TILES)
            sums[t * TILES + KEY_TILES + tile][cell] *= factors[query];
    }
}

void stage_weights() {
    UNROLL(t, TOKEN_TILES)
        UNROLL(tile, KEY_TILES) {
            const uint first = WEIGHTS_START + t * TILE_M * WEIGHT_STRIDE;
            const uint key = (gl_SubgroupID * KEY_TILES + tile) * TILE_N;
            SumTile weights = sums[t * TILES + tile];
            UNROLL(cell, CELLS)
                weights[cell] = exp2(weights[cell]);
#ifdef MATRIX
            coopMatStore(TileOf(float16_t)(weights), staged, first + key / 8, WEIGHT_STRIDE,
                         ROW_MAJOR);
#else
            UNROLL(i, 4)
                staged[first + i * WEIGHT_STRIDE + (key + LANE) / 4][LANE % 4] =
                    floatBitsToUint(weights[i]);
#endif
        }
}

void add_up_weights() {
    const uint VECTORS = BLOCK / VECTOR_NUMBERS;
    UNROLL(i, DIV_UP(VECTORS, PARTS)) {
        const uint vector = i * PARTS + THREAD / QUERIES;
        if (VECTORS % PARTS != 0 && vector >= VECTORS)
            continue;
        const uvec4 words = staged[WEIGHTS_START + THREAD % QUERIES * WEIGHT_STRIDE + vector];
#ifdef MATRIX
        const vec2 pair = vec2((unpackFloat2x16(words.x) + unpackFloat2x16(words.y)) +
                               (unpackFloat2x16(words.z) + unpackFloat2x16(words.w)));
        total += pair.x + pair.y;
#else
        total += dot(uintBitsToFloat(words), vec4(1));
#endif
    }
}

// Where a query's result, or its part of one, starts.
uint result_start(uint query) {
    const uint token = (first_query + query) / HEAD_GROUP;
    const uint head = kv_head * HEAD_GROUP + (first_query + query) % HEAD_GROUP;
    return args.splits > 1 ? partial_start(sequence, token, head, split)
                           : ((info.first_row + token) * HEADS + head) * VALUE_SIZE;
}

void finish(bool settled, float sink) {
    OutFloats result = OutFloats(args.splits > 1 ? args.partials : args.result);
    totals[THREAD] = total;
    barrier();
    if (THREAD < query_count) {
        float whole = 0;
        UNROLL(i, PARTS)
            whole += totals[i * QUERIES + THREAD];
        factors[THREAD] =
            args.splits > 1 ? 1 : 1 / (whole + exp2(min(sink - references[THREAD], 120)));
        if (args.splits > 1) {
            result.at[starts[THREAD] + VALUE_PADDED] = settled ? references[THREAD] : LOWEST;
            result.at[starts[THREAD] + VALUE_PADDED + 1] = whole;
        }
    }
    barrier();
    EACH_CELL(query, cell, t)
        if (query < query_count) {
            const uint first = gl_SubgroupID * VALUE_TILES * TILE_N + cell_row(cell);
            OutFloats row = OutFloats(float_address(address(result), starts[query] + first));
            UNROLL(tile, VALUE_TILES)
                if (SUBGROUPS * VALUE_TILES * TILE_N == VALUE_SIZE ||
                    first + tile * TILE_N < VALUE_SIZE)
                    row.at[tile * TILE_N] =
                        sums[t * TILES + KEY_TILES + tile][cell] * factors[query];
        }
}

void main() {
    sequence = gl_WorkGroupID.z / args.splits;
    split = gl_WorkGroupID.z % args.splits;
    kv_head = gl_WorkGroupID.x;
    info = Sequences(args.sequences).at[sequence];
    // Each of the loads that follow may come from memory, so the unrelated ones start now.
    uint warmed =
        Words(args.parameters).at[min(THREAD * 8, SINKS)] ^
        Words(args.pages)
            .at[4 * (sequence * args.table_stride + min(LANE % 4, args.table_stride - 1))];
    first_query = (gl_NumWorkGroups.y - 1 - gl_WorkGroupID.y) * QUERIES; // the longest work first
    const float sink = sink_of(kv_head * HEAD_GROUP + (first_query + THREAD) % HEAD_GROUP);
    find_cells();
    if (first_query >= info.row_count * HEAD_GROUP)
        return;
    query_count = min(info.row_count * HEAD_GROUP - first_query, QUERIES);

    const uint oldest = first_visible(position_of(0)) / BLOCK;
    const uint block_count = position_of(query_count - 1) / BLOCK + 1 - oldest;
    const uint first_block = oldest + block_count * split / args.splits;
    const uint end_block = oldest + block_count * (split + 1) / args.splits;
    const page_place first_pages = fetch_pages(first_block);

    // A lone row's key and value are needed only by the last split, which writes them itself.
    const bool appends = APPENDS && split == args.splits - 1;
    if (appends && LANE < CLUSTER) {
        if (gl_SubgroupID == SUBGROUPS - 1)
            append_key(sequence, info.first_row, kv_head, info.position);
        if (gl_SubgroupID == MAX(SUBGROUPS, 2) - 2)
            append_value(sequence, info.first_row, kv_head, info.position);
    }
    stage_queries();
    totals[THREAD] = uintBitsToFloat(warmed);
    if (THREAD < QUERIES) {
        references[THREAD] = 0;
        peaks[THREAD] = key_of(LOWEST);
        positions[THREAD] = THREAD < query_count ? position_of(THREAD) : ~0u;
        starts[THREAD] = result_start(THREAD);
        unsettled_block = ~0u;
    }
    if (appends)
        controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup,
                       gl_StorageSemanticsShared | gl_StorageSemanticsBuffer,
                       gl_SemanticsAcquireRelease | gl_SemanticsMakeAvailable |
                           gl_SemanticsMakeVisible);
    else
        barrier();
    enter_block(first_pages, first_block);
    start_fetching(false);

    bool settled = THREAD >= query_count;
    total = 0;
    UNROLL(i, TOKEN_TILES * TILES)
        sums[i] = SumTile(0);
    [[dont_unroll]] for (uint block = first_block; block < end_block; block++) {
        value_block = key_block;
        value_block_pages = key_block_pages;
        const page_place next_pages = fetch_pages(block + 1);
        EACH_CELL(query, cell, t) {
            const float start = -references[query];
            UNROLL(tile, KEY_TILES)
                sums[t * TILES + tile][cell] = start;
        }
        multiply(false);
        start_fetching(true);
        mask_scores(block);
        float peak = LOWEST;
        EACH_CELL(query, cell, t)
            peak = max(peak, peak_of(t, cell));
        if (peak > SCORE_LIMIT || !settled)
            unsettled_block = block;
        barrier();
        if (unsettled_block == block)
            move_references(settled);
        stage_weights();
        enter_block(next_pages, block + 1);
        if (block + 1 < end_block)
            start_fetching(false);
        barrier();
        multiply(true);
        add_up_weights();
    }
    finish(settled, sink);
}
