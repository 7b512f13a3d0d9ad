library_sources += files(
  'devices.c',
  'inspect.c',
  'model.c',
  'pull.c',
  'quantize.c',
  'request.c',
)
