library_sources += files('cut.c', 'formulas.c', 'graph.c', 'interpreter.c', 'node.c', 'plan.c')
