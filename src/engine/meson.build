library_sources += files(
  'batch.c',
  'cache.c',
  'draft.c',
  'engine.c',
  'job.c',
  'pace.c',
  'placement.c',
  'plan.c',
  'sampler.c',
  'scheduler.c',
  'seats.c',
  'spread.c',
)
