# The runtime is opened when it is first needed, so this builds without OpenVINO.
config.set('HAVE_OPENVINO', true)
library_sources += files(
  'compile.c',
  'devices.c',
  'disk_cache.c',
  'feed.c',
  'host_cache.c',
  'ir.c',
  'lane.c',
  'plain_cache.c',
  'runner.c',
  'runtime.c',
  'settings.c',
  'translate.c',
  'translate_attention.c',
  'translate_experts.c',
  'translate_product.c',
  'translate_recurrent.c',
  'weights.c',
)
