/* How many prompt rows a step can take in a given time. A row costs more the deeper it lies; the
 * graph gives that curve, and measured steps give its scale. */
#pragma once

#include "engine/plan.h"

typedef struct pace {
    double depth_work;    /* what each earlier position adds to a row, whose own work is 1 */
    double work_seconds;  /* for one unit of work */
    double reply_seconds; /* for a step that has only replies */
    int chunk_rows;       /* as in backend_footprint */
} pace;

pace pace_estimate(const engine_plan *plan);
double pace_work(const pace *self, int position, int rows);

/* The work that the next step may give to prompts. */
double pace_allowance(const pace *self, bool has_replies);
/* The rows of a chunk that starts at `position`: at most `wanted`, and within `allowance` unless
 * that is too few to be worth a step. */
int pace_chunk(const pace *self, int position, int wanted, double allowance);

/* `limited` says that the allowance cut a prompt short. */
void pace_record(pace *self, double prompt_work, bool limited, double seconds);
