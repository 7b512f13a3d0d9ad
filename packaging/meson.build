# What is installed beside the program, the library and its header.
datadir = get_option('datadir')

import('pkgconfig').generate(
  libstoker,
  description: 'Runs language models on a CPU, GPU or NPU',
)

# systemd looks in share/ under /usr/local and ~/.local, but packages use lib/.
configure_file(
  input: 'stoker.service.in',
  output: 'stoker.service',
  configuration: {'bindir': get_option('prefix') / get_option('bindir')},
  install_dir: (get_option('prefix') == '/usr' ? 'lib' : datadir) / 'systemd/user',
)

if meson.can_run_host_binaries()
  foreach file : [
    [['manual'], 'stoker.1', get_option('mandir') / 'man1'],
    [['completions', 'bash'], 'stoker', datadir / 'bash-completion/completions'],
    [['completions', 'zsh'], '_stoker', datadir / 'zsh/site-functions'],
    [['completions', 'fish'], 'stoker.fish', datadir / 'fish/vendor_completions.d'],
  ]
    custom_target(
      command: [stoker, file[0]],
      output: file[1],
      capture: true,
      install: true,
      install_dir: file[2],
    )
  endforeach
endif

install_subdir('../docs', install_dir: datadir / 'doc/stoker')
install_subdir('../examples', install_dir: datadir / 'doc/stoker')
install_subdir('routers', install_dir: datadir / 'doc/stoker')
install_data('../LICENSE', install_dir: datadir / 'doc/stoker')
