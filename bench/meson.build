executable('probe', 'probe.c', dependencies: core_dep)
executable('text_speed', 'text_speed.c', dependencies: core_dep)
