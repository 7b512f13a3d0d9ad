library_sources += files('handover.c', 'joint.c', 'ranks.c', 'remote.c', 'stages.c')
