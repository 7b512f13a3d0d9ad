library_sources += files('inspect.c', 'pull.c', 'quantize.c')
