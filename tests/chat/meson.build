unit_tests += {'parser': files('parser_test.c'), 'referee': files('referee_test.c')}

outside_data = '-DOUTSIDE_DATA="@0@"'.format(meson.project_source_root() / '../shared/data')
test(
  'templates',
  executable('templates_test', 'templates_test.c', c_args: outside_data, dependencies: test_deps),
  timeout: 600,
)
