/* The delta rule. The columns of a state do not affect each other, so a strip of them stays in the
 * first-level cache while a whole chunk of tokens passes, and is read and written once a token. */
#include "backend/cpu/kernels/parts.h"

enum { STRIP_VECTORS = REGISTERS == 32 ? 4 : 2 };

/* A strip of `vectors`, of which only the last may have fewer than LANES columns. */
typedef struct strip {
    const delta_call *call;
    int first, vectors, last_columns;
} strip;

INLINE int columns_in(const strip *s, int vector) {
    return vector == s->vectors - 1 ? s->last_columns : LANES;
}

/* One pass over the state. If `finishes`, it adds token `t` with its `recalled` values and writes
 * its result; if `begins`, it then decays the state for the next token, and recalls for that. */
INLINE void pass(const strip *s, int t, bool finishes, bool begins,
                 vfloat recalled[STRIP_VECTORS]) {
    const delta_call *call = s->call;
    const ptrdiff_t now = (ptrdiff_t)t * call->key_size, next = now + call->key_size;
    vfloat change[STRIP_VECTORS] = {0}, result[STRIP_VECTORS] = {0};
    UNROLLED_FOR (int j = 0; j < s->vectors; j++) {
        if (finishes)
            change[j] =
                (load_some(call->v + t * call->v_stride + s->first + j * LANES, columns_in(s, j)) -
                 recalled[j]) *
                call->beta[t];
        recalled[j] = (vfloat){0};
    }
    for (int i = 0; i < call->key_size; i++) {
        float *row = call->state + i * call->columns + s->first;
        const vfloat k = splat(finishes ? call->k[now + i] : 0),
                     q = splat(finishes ? call->q[now + i] : 0);
        const vfloat kept = splat(begins ? call->kept[next + i] : 0);
        const vfloat next_k = splat(begins ? call->k[next + i] : 0);
        UNROLLED_FOR (int j = 0; j < s->vectors; j++) {
            vfloat state = load_some(row + j * LANES, columns_in(s, j));
            if (finishes) {
                state = multiply_add(k, change[j], state);
                result[j] = multiply_add(q, state, result[j]);
            }
            if (begins) {
                state *= kept;
                recalled[j] = multiply_add(next_k, state, recalled[j]);
            }
            store_some(row + j * LANES, state, columns_in(s, j));
        }
    }
    if (!finishes)
        return;
    UNROLLED_FOR (int j = 0; j < s->vectors; j++)
        store_some(call->y + t * call->y_stride + s->first + j * LANES, result[j],
                   columns_in(s, j));
}

INLINE void run_strip(strip s) {
    vfloat recalled[STRIP_VECTORS];
    pass(&s, -1, false, true, recalled);
    for (int t = 0; t < s.call->tokens - 1; t++)
        pass(&s, t, true, true, recalled);
    pass(&s, s.call->tokens - 1, true, false, recalled);
}

static void delta(const delta_call *shared) {
    const delta_call call = *shared;
    const unsigned mode = flush_subnormals();
    int first = 0;
    for (; first + STRIP_VECTORS * LANES <= call.columns; first += STRIP_VECTORS * LANES)
        run_strip((strip){&call, first, STRIP_VECTORS, LANES});
    for (; first < call.columns; first += LANES)
        run_strip((strip){&call, first, 1, MIN(call.columns - first, LANES)});
    restore_subnormals(mode);
}

void LEVELED(fill_delta)(cpu_kernels *kernels) {
    kernels->delta = delta;
}
