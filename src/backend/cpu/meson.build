config.set('HAVE_CPU', true)
library_sources += files(
  'attention.c',
  'cpu_backend.c',
  'experts.c',
  'isa.c',
  'key_balance.c',
  'plain_cache.c',
  'nodes.c',
  'product.c',
  'project.c',
  'ranges.c',
  'recurrent.c',
  'rowwise.c',
  'weights.c',
)

kernel_sources = files(
  'kernels/attend.c',
  'kernels/delta.c',
  'kernels/heads.c',
  'kernels/multiply_float.c',
  'kernels/multiply_integer.c',
  'kernels/pack.c',
  'kernels/prepare.c',
  'kernels/rows.c',
  'kernels/table.c',
)

kernel_levels = {'generic': ['-DLANES=4']}
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mf16c', '-mtune=skylake']
  kernel_levels += {
    'avx2': ['-DLANES=8', avx2],
    'avx_vnni': ['-DLANES=8', avx2, '-mavxvnni'],
    'avx512': ['-DLANES=16', avx2, '-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mavx512vnni'],
  }
endif

# The kernels unroll by hand, so -O3 would only slow the build; and they read the same bytes as
# several kinds of vector.
kernel_flags = ['-O2', '-ftree-vectorize', '-fno-strict-aliasing']

# These two checks multiply the time to compile the unrolled kernels. The plain level, which has the
# same source, keeps the second.
is_sanitized = get_option('b_sanitize') != 'none'
kernel_flags += is_sanitized ? ['-fno-sanitize-address-use-after-scope'] : []

foreach level, flags : kernel_levels
  flags += is_sanitized and level != 'generic' ? ['-fno-sanitize=undefined'] : []
  library_parts += static_library(
    'kernels-' + level, kernel_sources,
    c_args: [flags, '-DLEVEL=' + level, kernel_flags],
    include_directories: includes,
    gnu_symbol_visibility: 'hidden',
    pic: true,
  )
endforeach
