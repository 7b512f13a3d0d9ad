/* Rotary position embedding. Every scaling scheme comes down to a table and a magnitude. */
#pragma once

#include "families/builder.h"

typedef struct rope_options {
    bool adjacent;
    bool exact_yarn_limits; /* unless the file says otherwise; most models round them */
} rope_options;

/* Call these outside the layers, which share the table. */
rope read_rope(builder *b, rope_options options);
/* For the windowed layers of Gemma, which have their own base and no scaling. */
rope read_local_rope(builder *b, int head_size);

/* By how much YaRN lengthens queries and keys. */
double yarn_magnitude(double factor, double log_multiplier);
