library_sources += files('reference.c', 'registry.c')

subdir('cpu')
subdir('vulkan')
subdir('openvino')
subdir('joint')
