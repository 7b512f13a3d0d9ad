# An old glslc or old headers leave out the faster tiers; none at all leaves out the back end.
vulkan_prefix = get_option('vulkan_prefix')
glslc = find_program(
  vulkan_prefix != '' ? vulkan_prefix / 'bin/glslc' : 'glslc',
  native: true,
  required: get_option('vulkan'),
)
vulkan_headers = declare_dependency(
  compile_args: vulkan_prefix != '' ? ['-isystem', vulkan_prefix / 'include'] : [],
)
vulkan_enabled = glslc.found() and cc.has_header_symbol(
  'vulkan/vulkan_core.h', 'VK_API_VERSION_1_3',
  dependencies: vulkan_headers,
  required: get_option('vulkan'),
)
if not vulkan_enabled
  if not get_option('vulkan').disabled()
    warning('Building without Vulkan, which needs glslc and the Vulkan 1.3 headers')
  endif
  subdir_done()
endif

glslc_command = [glslc, '--target-env=vulkan1.3', '-O']

# The macros of each tier, and a shader that tells whether the compiler knows its extension.
tiers = {'': []}
foreach tier, flags : {'dot': ['-DDOT'], 'matrix': ['-DMATRIX']}
  trial = run_command(glslc_command, flags, '-o', '-', '-S', files('shaders/map.comp'), check: false)
  if trial.returncode() == 0 and (tier == 'dot' or cc.has_header_symbol(
    'vulkan/vulkan_core.h', 'VK_KHR_cooperative_matrix', dependencies: vulkan_headers))
    tiers += {tier: flags}
    config.set('HAVE_VULKAN_' + tier.to_upper(), true)
  else
    missing = 'The fast Vulkan shaders (@0@) need glslc and headers of 2025 or later'.format(tier)
    assert(not get_option('vulkan').enabled(), missing)
    warning(missing)
  endif
endforeach
if 'matrix' in tiers
  tiers += {'matrix_int8': ['-DMATRIX', '-DINT8']}
endif

shader_tiers = {
  'append': [],
  'attention': ['matrix'],
  'convolve': [],
  'delta': [],
  'embed': [],
  'group_experts': [],
  'map': [],
  'matmul': ['dot', 'matrix', 'matrix_int8'],
  'matvec': ['dot'],
  'merge': [],
  'norm': [],
  'prepare': [],
  'route': [],
  'spin': [],
  'top_k': [],
  'warm': [],
}
compiled_shaders = []
shader_words = ''
shader_rows = ''
foreach source, faster : shader_tiers
  foreach tier : [''] + faster
    if tier not in tiers
      continue
    endif
    name = tier == '' ? source : source + '_' + tier
    compiled_shaders += custom_target(
      input: 'shaders' / source + '.comp',
      output: name + '.spv.inc',
      depfile: name + '.spv.d',
      command: [glslc_command, tiers[tier], '-mfmt=c', '-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT@', '@INPUT@'],
    )
    shader_words += 'static const uint32_t @0@_words[] =\n#include "@0@.spv.inc"\n;\n'.format(name)
    shader_rows += '[SHADER_@1@] = {"@0@", @0@_words, sizeof @0@_words},\n'.format(name, name.to_upper())
  endforeach
endforeach
configure_file(
  input: 'embedded_shaders.h.in',
  output: 'embedded_shaders.h',
  configuration: {'WORDS': shader_words, 'ROWS': shader_rows},
)

config.set('HAVE_VULKAN', true)
library_parts += static_library(
  'stoker-vulkan',
  compiled_shaders,
  files(
    'api.c',
    'choice.c',
    'commands.c',
    'formats.c',
    'gpu.c',
    'pipelines.c',
    'plan.c',
    'plan_attention.c',
    'plan_products.c',
    'pools.c',
    'profile.c',
    'runner.c',
    'slots.c',
    'trials.c',
    'tuning.c',
    'upload.c',
    'vulkan.c',
    'weights.c',
  ),
  include_directories: includes,
  dependencies: [vulkan_headers, dependency('libxxhash').partial_dependency(compile_args: true)],
  gnu_symbol_visibility: 'hidden',
  pic: true,
)
