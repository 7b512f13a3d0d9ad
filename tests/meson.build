cmocka = dependency('cmocka')
test_deps = [core_dep, cmocka]

# Each folder adds `'name': files(...)` to this, for build/tests/name_test.
unit_tests = {}

foreach folder : [
  'base', 'format', 'text', 'families', 'backend', 'cpu', 'vulkan', 'openvino', 'engine',
  'grammar', 'chat', 'server', 'cli', 'doctor', 'placement',
]
  subdir(folder)
endforeach

foreach name, sources : unit_tests
  test(name, executable(name + '_test', sources, dependencies: test_deps), timeout: 600)
endforeach
