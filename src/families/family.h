/* Model families: from a file on disk to a graph. */
#pragma once

#include "format/model_file.h"
#include "graph/graph.h"

/* Opens a GGUF file, a safetensors folder or an OpenVINO export. The last two are presented under
 * GGUF's keys, names and layouts, tokenizer included, so nothing above this can tell them apart. */
stoker_status model_file_open(const char *path, model_file **file, stoker_error *error);

/* Checks every key and tensor and returns a finished graph, which `file` must outlive. `context` is
 * the most positions that it will run, or 0 for all that the model was trained on. */
stoker_status family_build_graph(const model_file *file, int context, graph **built,
                                 stoker_error *error);

/* Whether the file has a block that predicts further tokens, in a family whose block we know. */
bool family_has_predictor(const model_file *file);
/* Builds the model again, so that it leaves each row's final hidden state in the step's relay, and
 * the predictor. A row of that takes a token and, from the relay, the hidden state of the position
 * before. An output gives logits for a first part of the vocabulary, and leaves its own hidden
 * state there. Free both graphs even if this fails. */
stoker_status family_build_predicting(const model_file *file, int context, graph **model,
                                      graph **predictor, stoker_error *error);
