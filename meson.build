project(
  'stoker', 'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0.0',
  default_options: ['c_std=gnu11', 'buildtype=release', 'warning_level=2', 'b_ndebug=if-release'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  # Results must not depend on where a compiler chooses to fuse a multiply and an add.
  '-ffp-contract=off',
  '-fno-math-errno',
  '-Wshadow',
  '-Wvla',
  '-Wstrict-prototypes',
  '-Wmissing-prototypes',
  '-Wno-missing-field-initializers',
  language: 'c',
)

# Prompts on disk are only given back to the build that computed them.
add_project_link_arguments('-Wl,--build-id', language: 'c')

includes = include_directories('.', 'include', 'src')
config = configuration_data()
config.set_quoted('STOKER_VERSION', meson.project_version())

# Each folder adds to these.
library_sources = []
library_parts = []
library_deps = []
program_sources = []
program_deps = []

foreach folder : [
  'base', 'format', 'text', 'graph', 'families', 'backend', 'engine', 'chat', 'api', 'server', 'cli',
]
  subdir('src' / folder)
endforeach

configure_file(output: 'config.h', configuration: config)

# The program and the tests link this, since they use more than the public names.
core = static_library(
  'stoker-core', library_sources,
  include_directories: includes,
  dependencies: library_deps,
  link_whole: library_parts,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)
core_dep = declare_dependency(
  link_with: core,
  include_directories: includes,
  dependencies: library_deps,
)

if program_sources.length() > 0
  libstoker = shared_library(
    'stoker',
    link_whole: core,
    dependencies: library_deps,
    version: meson.project_version(),
    install: true,
  )
  install_headers('include/stoker.h')
  stoker = executable(
    'stoker', program_sources,
    dependencies: [core_dep, program_deps],
    install: true,
  )
  subdir('packaging')
endif

subdir('bench')

if get_option('tests')
  subdir('tests')
endif
