if vulkan_enabled
  # test_faults.py puts this in the loader's place.
  shared_module(
    'faulty_loader', 'faulty_loader.c',
    dependencies: [vulkan_headers, dependency('dl')],
    override_options: ['b_sanitize=none'],
  )
endif
