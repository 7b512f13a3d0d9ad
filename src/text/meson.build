library_sources += files('encode.c', 'import.c', 'splits.c', 'tokenizer.c')
library_deps += [
  dependency('libpcre2-8'),
  dependency('libutf8proc'),
  dependency('libxxhash').partial_dependency(compile_args: true),
]
