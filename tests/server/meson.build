executable(
  'faulty_stoker', 'faulty_device.c',
  objects: stoker.extract_all_objects(recursive: false),
  dependencies: [core_dep, program_deps],
  link_args: '-Wl,--wrap=device_find',
)
