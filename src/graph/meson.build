library_sources += files('formulas.c', 'graph.c', 'interpreter.c', 'node.c', 'plan.c')
