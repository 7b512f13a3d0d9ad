library_sources += files(
  'encode.c', 'import.c', 'splits.c', 'tokenizer.c',
  'jinja/filters.c', 'jinja/interpreter.c', 'jinja/lexer.c', 'jinja/methods.c', 'jinja/operators.c',
  'jinja/parser.c', 'jinja/print.c', 'jinja/strings.c', 'jinja/template.c', 'jinja/value.c',
)
library_deps += [
  dependency('libpcre2-8'),
  dependency('libutf8proc'),
  dependency('libxxhash').partial_dependency(compile_args: true),
]
