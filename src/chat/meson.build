library_sources += files(
  'chat.c', 'dialect.c', 'guide.c', 'history.c', 'literal.c', 'markup.c', 'parser.c',
  'pattern.c', 'prompt.c', 'reply.c', 'stops.c', 'syntax.c', 'tools.c',
  'transcript.c', 'turns.c',
)
subdir('grammar')
