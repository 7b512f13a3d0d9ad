library_sources += files(
  'charset.c', 'constraints.c', 'gbnf.c', 'matcher.c', 'numbers.c', 'patterns.c', 'schema.c',
  'states.c',
)
