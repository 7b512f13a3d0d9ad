program_sources += files(
  'agent.c',
  'answer.c',
  'bench.c',
  'bench_report.c',
  'conversation.c',
  'files.c',
  'input.c',
  'logits_file.c',
  'main.c',
  'options.c',
  'perplexity.c',
  'run.c',
  'serve.c',
  'settings.c',
  'terminal.c',
  'tokenize.c',
)
program_deps += dependency('libedit')
