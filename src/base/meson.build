library_sources += files(
  'arena.c',
  'buffer.c',
  'console.c',
  'error.c',
  'file.c',
  'json.c',
  'json_write.c',
  'machine.c',
  'partial_file.c',
  'paths.c',
  'slice.c',
  'thread.c',
  'thread_pool.c',
)
library_deps += [
  cc.find_library('m'),
  dependency('dl'),
  dependency('threads'),
  dependency('hwloc'),
  dependency('json-c'),
  dependency('libutf8proc'),
]
