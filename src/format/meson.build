library_sources += files(
  'encode.c',
  'gguf.c',
  'gguf_write.c',
  'grids.c',
  'hub/download.c',
  'hub/http.c',
  'hub/hub.c',
  'hub/listing.c',
  'model_file.c',
  'quantize.c',
  'tensor.c',
  'tensor_type.c',
)
library_deps += [dependency('libcurl', version: '>=7.85'), dependency('libcrypto')]
library_sources += files('safetensors.c', 'tensor_view.c')
library_sources += files('ir_file.c', 'ir_weights.c', 'openvino_export.c')
library_deps += dependency('expat')
