library_sources += files('gguf.c', 'grids.c', 'model_file.c', 'tensor.c', 'tensor_type.c')
