unit_tests += {'format': files('format_test.c')}
executable('decode_tensors', 'decode_tensors.c', dependencies: core_dep)
