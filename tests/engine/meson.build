unit_tests += {
  'engine': files('engine_test.c', 'fake.c'),
  'sampler': files('sampler_test.c'),
  'scheduler': files('scheduler_test.c', 'fake.c'),
}
