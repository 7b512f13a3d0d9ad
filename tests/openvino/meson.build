# The Python tests use these.
executable('write_ir', 'write_ir.c', dependencies: core_dep)
shared_module(
  'pretend_gpu', 'pretend_gpu.c',
  dependencies: dependency('dl'),
  override_options: ['b_sanitize=none'],
)
shared_module('openvino_c', 'old_runtime.c')
