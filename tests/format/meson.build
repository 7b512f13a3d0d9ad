executable('format_tool', 'format_tool.c', dependencies: core_dep)
