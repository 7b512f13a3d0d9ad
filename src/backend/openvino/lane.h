/* A lane keeps one sequence's keys and values where a device can use them, from step to step.
 *
 * Its slots are never moved. A position that is rolled back or leaves the window stays in its slot
 * and is masked, until so many have piled up that it pays to start again from the host's pages. */
#pragma once

#include "backend/openvino/compile.h"
#include "backend/openvino/host_cache.h"

/* The position of a slot that holds none. It lies after every row, so no row sees it. */
enum { NO_POSITION = INT32_MAX };

/* A zeroed lane is free. */
typedef struct lane {
    const rung *rung;
    uint64_t sequence, last_use;
    ARRAY(int32_t) positions[POOL_COUNT]; /* of each slot */
    ov_request *many_rows, *one_row;
    /* The tensors of earlier keys and values, one after another. A stateful request takes them in
     * with its first run, and then they are freed. */
    uint8_t *past;
    size_t past_bytes;
} lane;

/* Makes the lane hold what rows from `position` on will look back on. */
stoker_status lane_prepare(lane *self, const rung *needed, const host_cache *pages,
                           const step_sequence *sequence, int position, stoker_error *error);

/* After a run whose keys and values have been written to the pages. */
stoker_status lane_advance(lane *self, const host_cache *pages, const step_sequence *sequence,
                           int first, int end, stoker_error *error);

void lane_release(lane *self);

/* Points an input or an output of a request at the host's memory. */
stoker_status request_bind(ov_request *request, bool is_output, size_t index, element type,
                           dims shape, void *data, stoker_error *error);
