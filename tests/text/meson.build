executable('tokenizer_tool', 'tokenizer_tool.c', dependencies: core_dep)
executable('jinja_tool', 'jinja_tool.c', dependencies: core_dep)
