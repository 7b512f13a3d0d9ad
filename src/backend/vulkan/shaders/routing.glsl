// Chooses a token's experts, with the whole workgroup. Each expert counts those that beat it.

const uint GROUP_EXPERTS = EXPERTS / MAX(EXPERT_GROUPS, 1);

shared uint expert_keys[ROUND_UP(MAX(EXPERTS, 1), 16)];
shared uint group_keys[MAX(EXPERT_GROUPS, 1)];
shared expert_choice chosen[MAX(USED, 1)];

bool beats(uint key, uint index, uint other_key, uint other_index) {
    return (uint64_t(key) << 32 | other_index) > (uint64_t(other_key) << 32 | index);
}

void drop_worst_groups() {
    for (uint group = THREAD; group < EXPERT_GROUPS; group += THREADS) {
        uint first = 0, second = 0;
        for (uint i = 0; i < GROUP_EXPERTS; i++) {
            const uint key = expert_keys[group * GROUP_EXPERTS + i];
            second = max(second, min(first, key));
            first = max(first, key);
        }
        group_keys[group] = key_of(value_of(first) + value_of(second));
    }
    barrier();
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        const uint own = expert / MAX(GROUP_EXPERTS, 1);
        uint place = 0;
        for (uint group = 0; group < EXPERT_GROUPS; group++)
            place += uint(beats(group_keys[group], group, group_keys[own], own));
        if (place >= EXPERT_GROUPS_USED)
            expert_keys[expert] = 0;
    }
    barrier();
}

float expert_score(float logit, vec2 softmax) {
    return SIGMOID ? sigmoid(logit) : exp(logit - softmax.x) / softmax.y;
}

// The largest logit and the total.
vec2 softmax_of(Floats logits) {
    const uint ROUNDS = DIV_UP(MAX(EXPERTS, 1), SUBGROUP);
    float own[ROUNDS], largest = LOWEST, total = 0;
    UNROLL(i, ROUNDS) {
        own[i] = i * SUBGROUP + LANE < EXPERTS ? logits.at[i * SUBGROUP + LANE] : LOWEST;
        largest = max(largest, own[i]);
    }
    largest = subgroupMax(largest);
    UNROLL(i, ROUNDS)
        total += exp(own[i] - largest);
    return vec2(largest, subgroupAdd(total));
}

// Fills `chosen`, with logits for weights.
void route(Floats logits, address choice_bias) {
    const bool ranks_scores =
        choice_bias != 0 || EXPERT_GROUPS > 0; // otherwise logits rank the same
    const vec2 softmax = ranks_scores && !SIGMOID ? softmax_of(logits) : vec2(0, 1);
    for (uint expert = THREAD; expert < ROUND_UP(EXPERTS, 16); expert += THREADS) {
        float rank = logits.at[min(expert, EXPERTS - 1)];
        if (ranks_scores)
            rank = expert_score(rank, softmax) +
                   (choice_bias != 0 ? Floats(choice_bias).at[min(expert, EXPERTS - 1)] : 0);
        expert_keys[expert] = expert < EXPERTS ? key_of(rank) : 0;
    }
    barrier();
    if (EXPERT_GROUPS > 0)
        drop_worst_groups();
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        const uint key = expert_keys[expert];
        uint place = 0;
        for (uint first = 0; first < EXPERTS; first += 16)
            UNROLL(i, 16)
                place += uint(beats(expert_keys[first + i], first + i, key, expert));
        if (place < USED)
            chosen[place] = expert_choice(expert, logits.at[expert]);
    }
    barrier();
}

// By one whole subgroup.
void write_choices(Floats logits, address choices, uint token, float scale) {
    const vec2 softmax = SIGMOID ? vec2(0, 1) : softmax_of(logits);
    float total = 0;
    for (uint slot = LANE; slot < USED; slot += SUBGROUP)
        total += expert_score(chosen[slot].weight, softmax);
    scale /= NORMALIZE ? subgroupAdd(total) + 1e-20 : 1;
    for (uint slot = LANE; slot < USED; slot += SUBGROUP)
        OutChoices(choices).at[token * USED + slot] =
            expert_choice(chosen[slot].expert, expert_score(chosen[slot].weight, softmax) * scale);
}
