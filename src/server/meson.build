program_sources += files(
  'access.c',
  'anthropic.c',
  'catalog.c',
  'exchange.c',
  'generation.c',
  'http.c',
  'llama.c',
  'metrics.c',
  'ollama.c',
  'openai.c',
  'page.c',
  'recent.c',
  'request.c',
  'responses.c',
  'routes.c',
  'status.c',
  'wire.c',
)
program_deps += [dependency('libmicrohttpd', version: '>=0.9.71'), dependency('libcrypto')]
subdir('web')
