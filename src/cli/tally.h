/* The mean and spread of a series of numbers. */
#pragma once

#include <math.h>
#include <stddef.h>

/* Zeroed is empty. */
typedef struct tally {
    size_t count;
    double mean, squares; /* the sum of squared distances from the mean */
} tally;

static inline void tally_add(tally *self, double value) {
    const double distance = value - self->mean;
    self->mean += distance / (double)++self->count;
    self->squares += distance * (value - self->mean);
}

static inline double tally_deviation(const tally *self) {
    return self->count > 1 ? sqrt(self->squares / (double)(self->count - 1)) : 0;
}

/* The standard error of the mean. */
static inline double tally_error(const tally *self) {
    return self->count ? tally_deviation(self) / sqrt((double)self->count) : 0;
}
