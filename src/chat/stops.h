/* Finds the first of any number of stop strings in a stream, in time linear in both. */
#pragma once

#include "base/arena.h"
#include "base/error.h"
#include "base/slice.h"

/* Once built it is only read, by any thread. A position in it starts as 0. */
typedef struct stop_set stop_set;

/* Ignores empty strings, and gives NULL if there are no others. */
stoker_status stop_set_create(arena *memory, const slice *stops, size_t count,
                              const stop_set **created, stoker_error *error);

/* Moves on by one byte. Returns the size of the longest stop string that ends there, or 0. */
size_t stop_set_step(const stop_set *self, uint32_t *position, char byte);

bool stop_set_has(const stop_set *self, slice text);

/* How many of the last bytes could be the start of a stop string. */
size_t stop_set_pending(const stop_set *self, uint32_t position);
