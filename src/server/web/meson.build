# The page's two libraries are the distribution's, or else those that ./start installs with npm.
fs = import('fs')
npm_modules = meson.project_source_root() / 'build-tools/web/node_modules'
found = {}
foreach name, places : {
  'marked': ['/usr/share/javascript/marked/marked.umd.js', npm_modules / 'marked/lib/marked.umd.js'],
  'prism': ['/usr/share/nodejs/prismjs/components', npm_modules / 'prismjs/components'],
}
  found += {name: fs.exists(places[0]) ? places[0] : places[1]}
  assert(fs.exists(found[name]), 'the web page needs ' + name + '; ./start --version installs it')
endforeach

# The whole core, for its licence. A language follows those that it extends.
page_libraries = [found['marked'], found['prism'] / 'prism-core.js']
foreach language : [
  'markup', 'css', 'clike', 'c', 'cpp', 'csharp', 'glsl', 'go', 'java', 'kotlin', 'javascript',
  'jsx', 'typescript', 'tsx', 'bash', 'diff', 'docker', 'ini', 'json', 'lua', 'makefile', 'python',
  'ruby', 'rust', 'sql', 'swift', 'toml', 'yaml',
]
  page_libraries += found['prism'] / 'prism-' + language + '.min.js'
endforeach

page_files = files(
  'api.js',
  'connection.js',
  'dom.js',
  'exchange.js',
  'format.js',
  'history.js',
  'icon.svg',
  'index.html',
  'layout.css',
  'main.js',
  'markdown.js',
  'monitor.js',
  'notice.js',
  'panels.js',
  'settings.js',
  'store.js',
  'theme.css',
  'transcript.css',
  'transcript.js',
)
libraries_js = custom_target(
  input: page_libraries,
  output: 'libraries.js',
  command: ['sed', '-s', '/^..# sourceMappingURL/d; $a;', '@INPUT@'],
  capture: true,
)
program_sources += custom_target(
  input: [page_files, libraries_js],
  output: 'page_files.c',
  command: [find_program('embed.sh'), '@INPUT@'],
  capture: true,
)
