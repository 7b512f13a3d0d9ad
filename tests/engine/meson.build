unit_tests += {
  'archive': files('archive_test.c', 'fake.c', 'rig.c'),
  'draft': files('draft_test.c', 'fake.c', 'rig.c'),
  'engine': files('engine_test.c', 'fake.c'),
  'sampler': files('sampler_test.c'),
  'scheduler': files('scheduler_test.c', 'fake.c', 'rig.c'),
}

# test_reuse.py runs this.
executable('reuse_check', 'reuse_check.c', dependencies: core_dep)
