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
