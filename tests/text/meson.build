executable('tokenizer_tool', 'tokenizer_tool.c', dependencies: core_dep)
