# whole_model.py runs this.
executable(
  'dump_logits', 'dump_logits.c', '../backend/driver.c',
  include_directories: '..',
  dependencies: test_deps,
)
