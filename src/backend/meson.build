subdir('cpu')
subdir('vulkan')
subdir('openvino')
