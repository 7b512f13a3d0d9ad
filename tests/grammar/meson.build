executable('grammar_tool', 'grammar_tool.c', dependencies: core_dep)
