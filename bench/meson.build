executable('probe', 'probe.c', dependencies: core_dep)
