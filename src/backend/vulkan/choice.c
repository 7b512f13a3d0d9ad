#include "backend/vulkan/choice.h"

#include <stdio.h>
#include <stdlib.h>

static const char *const tier_names[TIER_COUNT] = {"plain", "dot", "matrix", "matrix-int8"};
static const char *const role_names[ROLE_COUNT] = {"matvec", "matmul", "float-matmul", "prompt",
                                                   "reply"};

typedef struct field {
    const char *name;
    size_t offset;
    int least, most;
} field;

#define FIELD(type, name, least, most) {#name, offsetof(type, name), least, most}

static const field tiling_fields[] = {
    FIELD(tiling, tier, 0, TIER_COUNT - 1),
    FIELD(tiling, subgroup, 8, 64),
    FIELD(tiling, subgroups, 1, 128),
    FIELD(tiling, m, 4, 16),
    FIELD(tiling, n, 8, 64),
    FIELD(tiling, k, 8, 32),
    FIELD(tiling, shares, 1, 4),
    FIELD(tiling, direct, 0, 1),
    FIELD(tiling, row_tiles, 1, 8),
    FIELD(tiling, token_tiles, 1, 16),
    FIELD(tiling, depth, 1, 8),
    FIELD(tiling, buffers, 1, 4),
    FIELD(tiling, prefetch, 0, 1),
    FIELD(tiling, waves, 1, 32),
};
static const field choice_fields[] = {
    FIELD(kernel_choice, cores, 1, 4096),
    FIELD(kernel_choice, gflops, 1, 1 << 30),
    FIELD(kernel_choice, gigabytes, 1, 1 << 30),
};
static const field settings_fields[] = {
    FIELD(vulkan_settings, subgroup, 8, 64),
    FIELD(vulkan_settings, tune, 0, 1),
    FIELD(vulkan_settings, profile, 0, 1),
};

static bool set_field(const field *fields, size_t count, void *owner, const char *option) {
    for (const field *each = fields; each < fields + count; each++) {
        const size_t size = strlen(each->name);
        if (strncmp(option, each->name, size) != 0 || option[size] != '=')
            continue;
        char *end;
        const long number = strtol(option + size + 1, &end, 10);
        if (end == option + size + 1 || (*end && *end != '\n') || number < each->least ||
            number > each->most)
            return false;
        *(int *)((char *)owner + each->offset) = (int)number;
        return true;
    }
    return false;
}

static bool set_choice_field(kernel_choice *choice, const char *option) {
    for (kernel_role role = 0; role < ROLE_COUNT; role++) {
        const size_t size = strlen(role_names[role]);
        if (strncmp(option, role_names[role], size) == 0 && option[size] == '.')
            return set_field(tiling_fields, COUNT_OF(tiling_fields), &choice->roles[role],
                             option + size + 1);
    }
    return set_field(choice_fields, COUNT_OF(choice_fields), choice, option);
}

static bool set_setting(vulkan_settings *settings, const char *option) {
    static const matrix_shape tiles[] = {{8, 8, 8},   {8, 8, 16},   {8, 16, 16},
                                         {16, 8, 16}, {16, 16, 16}, {8, 8, 32},
                                         {8, 16, 32}, {16, 8, 32},  {16, 16, 32}};
    char spelled[32];
    for (int each = 0; each < TIER_COUNT; each++) {
        snprintf(spelled, sizeof spelled, "tier=%s", tier_names[each]);
        if (strcmp(option, spelled) == 0)
            return settings->tier = each, true;
    }
    for (const matrix_shape *tile = tiles; tile < tiles + COUNT_OF(tiles); tile++) {
        snprintf(spelled, sizeof spelled, "tile=%dx%dx%d", tile->m, tile->n, tile->k);
        if (strcmp(option, spelled) == 0)
            return settings->tile = *tile, true;
    }
    return set_field(settings_fields, COUNT_OF(settings_fields), settings, option);
}

stoker_status settings_read(const char *const *options, const gpu_info *info,
                            vulkan_settings *settings, stoker_error *error) {
    /* An emulation is only for tests, and slow to compile for. */
    *settings =
        (vulkan_settings){.tier = -1, .tune = info->kind != DEVICE_SOFTWARE, .options = options};
    for (; options && *options; options++)
        if (!set_setting(settings, *options) && !set_choice_field(&(kernel_choice){0}, *options))
            return FAIL(
                error, STOKER_INVALID,
                "the Vulkan option \"%s\" is unknown or out of range; the usual ones are "
                "tier=plain|dot|matrix|matrix-int8, tile=MxNxK, subgroup=N, tune=0|1 and profile=1",
                *options);
    tiling found[MAX_CANDIDATES];
    if (list_candidates(info, settings, NULL, ROLE_MATMUL, found) == 0)
        return FAIL(error, STOKER_UNSUPPORTED, "%s has no %s kernels in this build%s",
                    info->properties.deviceName, tier_names[MAX(settings->tier, 0)],
                    settings->tile.m || settings->subgroup ? " with that tile and subgroup" : "");
    return STOKER_OK;
}

void settings_apply(const vulkan_settings *settings, kernel_choice *choice) {
    for (const char *const *option = settings->options; option && *option; option++)
        set_choice_field(choice, *option);
}

static void write_fields(const field *fields, size_t count, const void *owner, const char *role,
                         buffer *out) {
    for (const field *each = fields; each < fields + count; each++)
        buffer_printf(out, "%s%s%s=%d\n", role, *role ? "." : "", each->name,
                      *(const int *)((const char *)owner + each->offset));
}

void choice_write(const kernel_choice *choice, buffer *out) {
    write_fields(choice_fields, COUNT_OF(choice_fields), choice, "", out);
    for (kernel_role role = 0; role < ROLE_COUNT; role++)
        write_fields(tiling_fields, COUNT_OF(tiling_fields), &choice->roles[role], role_names[role],
                     out);
}

bool choice_read(const char *text, kernel_choice *choice) {
    *choice = (kernel_choice){0};
    for (const char *line = text, *end; (end = strchr(line, '\n')); line = end + 1)
        if (!set_choice_field(choice, line))
            return false;
    /* Only a whole choice is written back as it was read. */
    buffer again = {0};
    choice_write(choice, &again);
    const bool whole = again.data && strcmp(again.data, text) == 0;
    buffer_free(&again);
    return whole;
}

static bool is_power_of_two(int number) {
    return (number & (number - 1)) == 0;
}

static bool tiling_fits(const tiling *form, const gpu_info *info, kernel_role role) {
    const bool matrices = form->tier >= TIER_MATRIX, attention = role >= ROLE_PROMPT_ATTENTION;
    const int threads = form->subgroup * form->subgroups,
              block = form->subgroups * form->row_tiles * form->n;
    const int sizes[] = {form->subgroup, form->subgroups, form->m,         form->n,
                         form->k,        form->shares,    form->row_tiles, form->token_tiles,
                         form->depth,    form->buffers};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (!is_power_of_two(sizes[i]))
            return false;
    const bool integer = form->tier == TIER_DOT || form->tier == TIER_MATRIX_INT8;
    if ((form->tier == TIER_DOT && !info->has_dot) ||
        (matrices && (!info->half_shapes.count || role == ROLE_MATVEC)) ||
        (integer && role > ROLE_MATMUL))
        return false;
    if (matrices ? (form->k == 32) != integer || form->m < 8 || form->n > 16 ||
                       form->m * form->n < 4 * form->subgroup
                 : form->m != 4 || form->n != form->subgroup || form->shares != 1)
        return false;
    return form->subgroup >= info->smallest_subgroup && form->subgroup <= info->largest_subgroup &&
           threads <= info->most_threads && form->subgroups <= info->most_subgroups &&
           (role != ROLE_MATVEC || threads >= TILE_ROWS * 8) &&
           (!form->direct || form->n * form->shares <= form->subgroup) &&
           (!attention || (threads >= form->m * form->token_tiles && block >= PAGE_TOKENS &&
                           block <= 8 * PAGE_TOKENS));
}

stoker_status choice_check(const kernel_choice *choice, const gpu_info *info, stoker_error *error) {
    for (kernel_role role = 0; role < ROLE_COUNT; role++)
        if (!tiling_fits(&choice->roles[role], info, role))
            return FAIL(error, STOKER_INVALID, "%s cannot run the %s kernel in that shape",
                        info->properties.deviceName, role_names[role]);
    if (choice->roles[ROLE_PROMPT_ATTENTION].shares != choice->roles[ROLE_REPLY_ATTENTION].shares)
        return FAIL(error, STOKER_INVALID, "prompt.shares and reply.shares must be equal");
    return STOKER_OK;
}

const char *role_name(kernel_role role) {
    return role_names[role];
}

void tiling_describe(const tiling *form, buffer *out) {
    buffer_append_string(out, tier_names[form->tier]);
    if (form->tier >= TIER_MATRIX)
        buffer_printf(out, " %dx%dx%d%s", form->m, form->n, form->k,
                      form->direct ? "" : " through shared memory");
}

void choice_describe(const kernel_choice *choice, buffer *out) {
    static const char *const jobs[] = {"replies", "prompts", "float weights", "attention"};
    for (kernel_role role = 0; role < COUNT_OF(jobs); role++) {
        buffer_printf(out, "%s%s ", role ? ", " : "", jobs[role]);
        tiling_describe(&choice->roles[role], out);
    }
    buffer_printf(out, "; subgroups of %d", choice->roles[ROLE_MATMUL].subgroup);
}

/* ---- Candidates ---- */

typedef struct candidate_list {
    const gpu_info *info;
    kernel_role role;
    tiling *items;
    int count;
} candidate_list;

/* The part of a tiling that is a matter of speed. */
typedef struct shape {
    int subgroups, row_tiles, token_tiles, depth, buffers, prefetch, waves;
} shape;

/* For narrow subgroups (Intel) and wide ones. On Intel a tile of any operand takes 8 of a thread's
 * 128 registers. The first of each row suits Mesa 26.1; the larger ones are for compilers that
 * spill less. A zeroed shape ends a row. */
/* clang-format off */
static const shape shapes[ROLE_COUNT][TIER_COUNT][2][3] = {
    [ROLE_MATVEC] = {
        [TIER_PLAIN]       = {{{32, 2, 1, 1, 1, 0, 1}},
                              {{16, 2, 1, 1, 1, 1, 2}}},
        [TIER_DOT]         = {{{32, 2, 1, 1, 1, 0, 1}, {32, 2, 1, 1, 1, 1, 1}, {32, 4, 1, 1, 1, 0, 1}},
                              {{16, 2, 1, 1, 1, 1, 2}}},
    },
    [ROLE_MATMUL] = {
        [TIER_PLAIN]       = {{{32, 1, 4, 2, 1, 0, 1}, {32, 2, 4, 2, 1, 0, 1}},
                              {{4, 2, 8, 2, 1, 1, 1}}},
        [TIER_DOT]         = {{{32, 1, 4, 4, 1, 0, 1}, {32, 2, 4, 4, 1, 0, 1}, {32, 1, 8, 2, 1, 0, 1}},
                              {{4, 2, 4, 4, 2, 1, 1}}},
        [TIER_MATRIX]      = {{{32, 1, 2, 4, 1, 1, 1}, {32, 1, 4, 2, 1, 0, 1}, {32, 2, 4, 2, 1, 0, 1}},
                              {{4, 4, 4, 1, 2, 1, 1}, {4, 2, 4, 2, 1, 1, 1}}},
        [TIER_MATRIX_INT8] = {{{32, 1, 1, 4, 1, 0, 1}, {32, 1, 2, 4, 1, 0, 1}},
                              {{8, 2, 4, 4, 1, 1, 1}}},
    },
    [ROLE_PROMPT_ATTENTION] = {
        [TIER_PLAIN]       = {{{16, 1, 2, 1, 1, 0, 4}, {8, 1, 4, 1, 1, 0, 4}},
                              {{2, 2, 4, 1, 2, 0, 8}, {1, 4, 2, 1, 2, 0, 16}}},
        [TIER_MATRIX]      = {{{16, 1, 1, 1, 1, 0, 4}, {16, 1, 2, 1, 1, 0, 2}, {16, 1, 4, 1, 1, 0, 2}},
                              {{4, 2, 4, 1, 1, 1, 2}, {4, 1, 2, 1, 1, 0, 2}}},
    },
    [ROLE_REPLY_ATTENTION] = {
        [TIER_PLAIN]       = {{{16, 1, 2, 1, 1, 0, 8}},
                              {{4, 1, 2, 1, 1, 1, 2}}},
        [TIER_MATRIX]      = {{{16, 1, 1, 1, 1, 0, 8}},
                              {{8, 2, 1, 1, 1, 1, 1}, {4, 1, 1, 1, 1, 0, 4}}},
    },
};
/* clang-format on */

static void add_shapes(candidate_list *list, tiling form) {
    const shape *row = shapes[list->role == ROLE_FLOAT_MATMUL ? ROLE_MATMUL : list->role][form.tier]
                             [form.subgroup >= 32];
    for (const shape *each = row; each < row + 3 && each->subgroups && list->count < MAX_CANDIDATES;
         each++) {
        form.subgroups = MIN(each->subgroups, list->info->most_threads / form.subgroup);
        form.row_tiles = each->row_tiles;
        form.token_tiles = each->token_tiles;
        form.depth = each->depth;
        form.buffers = each->buffers;
        form.prefetch = each->prefetch;
        form.waves = each->waves;
        if (tiling_fits(&form, list->info, list->role))
            list->items[list->count++] = form;
    }
}

/* The narrowest tile has one row for each lane, and the deepest needs the fewest instructions. */
static matrix_shape best_tile(const matrix_shapes *listed, int deepest) {
    matrix_shape best = {0};
    for (const matrix_shape *each = listed->items; each < listed->items + listed->count; each++)
        if (each->k <= deepest && each->m <= 16 &&
            (!best.m || each->n < best.n || (each->n == best.n && each->k > best.k)))
            best = *each;
    return best;
}

static void add_tier(candidate_list *list, const vulkan_settings *settings, tier level) {
    const gpu_info *info = list->info;
    tiling form = {.tier = (int)level, .m = 4, .k = 8, .shares = 1};
    if (level < TIER_MATRIX) {
        form.n = form.subgroup =
            settings->subgroup
                ? settings->subgroup
                : info->smallest_subgroup; /* wider ones have fewer registers for each lane */
        add_shapes(list, form);
        return;
    }
    const int deepest = level == TIER_MATRIX ? 16 : 32;
    const matrix_shape tile =
        settings->tile.m
            ? settings->tile
            : best_tile(level == TIER_MATRIX ? &info->half_shapes : &info->int8_shapes, deepest);
    if (!tile.m)
        return;
    form.m = tile.m;
    form.n = tile.n;
    form.k = settings->tile.m ? MIN(tile.k, deepest) : tile.k;
    form.subgroup = settings->subgroup
                        ? settings->subgroup
                        : CLAMP(tile.n, info->smallest_subgroup, info->largest_subgroup);
    form.shares = CLAMP(form.subgroup / tile.n, 1, 4);
    /* Only the check of results can vouch for a direct tiling. */
    for (form.direct = settings->tune; form.direct >= 0; form.direct--)
        add_shapes(list, form);
}

int list_candidates(const gpu_info *info, const vulkan_settings *settings,
                    const kernel_choice *so_far, kernel_role role, tiling found[MAX_CANDIDATES]) {
    candidate_list list = {info, role, found};
    if (role == ROLE_REPLY_ATTENTION) {
        add_shapes(&list, so_far->roles[ROLE_PROMPT_ATTENTION]);
        return list.count;
    }
    static const tier order[] = {TIER_MATRIX, TIER_MATRIX_INT8, TIER_DOT, TIER_PLAIN};
    for (size_t i = 0; i < COUNT_OF(order); i++) {
        /* A tier that was asked for is the only one for prompts, and the highest for the rest. */
        const int level = (int)order[i];
        if (settings->tier < 0 ||
            (role == ROLE_MATMUL ? level == settings->tier : level <= settings->tier))
            add_tier(&list, settings, order[i]);
    }
    return list.count;
}
