library_sources += files(
  'chat.c', 'dialect.c', 'guide.c', 'history.c', 'literal.c', 'markup.c', 'matchers.c', 'parser.c',
  'pattern.c', 'prompt.c', 'recall.c', 'referee.c', 'reply.c', 'stops.c', 'syntax.c', 'tools.c',
  'transcript.c', 'turns.c',
)
subdir('grammar')
