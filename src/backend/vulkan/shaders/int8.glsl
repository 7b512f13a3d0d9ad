// Inputs as INPUT_INT8.

// Eight neighbouring lanes each bring four values of a group. Each gets its own four as bytes, and
// the group's scale and sums.
uint quantize_quad(vec4 quad, out vec4 summary) {
    float peak = largest_magnitude(quad);
    UNROLL(bit, 3)
        peak = max(peak, subgroupShuffleXor(peak, 1u << bit));
    // Adding this rounds to an integer, and leaves that in the low bits.
    const float rounder = 12582912;
    const uvec4 bits = floatBitsToUint(fma(quad, vec4(127 / max(peak, 1e-30)), vec4(rounder)));
    int own_half = int(bits.x + bits.y + bits.z + bits.w - 4 * floatBitsToUint(rounder));
    UNROLL(bit, 2)
        own_half += subgroupShuffleXor(own_half, 1u << bit);
    const vec2 halves = vec2(own_half, subgroupShuffleXor(own_half, 4));
    summary = peak / 127 * vec4(1, (LANE & 4) == 0 ? halves : halves.yx, halves.x + halves.y);
    return bits.x & 0xff | (bits.y & 0xff) << 8 | (bits.z & 0xff) << 16 | bits.w << 24;
}

// Adds a group's product to `total`, from the integer sums of its halves.
float add_group(float total, ivec2 sums, vec4 scales, vec4 summary, bool has_offset) {
    if (!HALF_GROUPS) {
        total = fma(float(sums.x + sums.y) * scales.x, summary.x, total);
        return has_offset ? fma(-scales.z, summary.w, total) : total;
    }
    total = fma(dot(vec2(sums), scales.xy), summary.x, total);
    return has_offset ? total - dot(scales.zw, summary.yz) : total;
}
