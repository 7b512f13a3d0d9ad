library_sources += files(
  'devices.c',
  'disk_cache.c',
  'drafting.c',
  'fit.c',
  'inspect.c',
  'model.c',
  'pull.c',
  'quantize.c',
  'request.c',
  'self_test.c',
)
