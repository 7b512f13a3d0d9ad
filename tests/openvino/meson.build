shared_module('pretend_gpu', 'pretend_gpu.c', dependencies: dependency('dl'), override_options: ['b_sanitize=none'])
