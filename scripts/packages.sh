# shellcheck shell=bash
# The system packages that ./start and ./check need, and how both install and configure.

# A row names who needs a package, and its name for apt, pacman and dnf; "-" if there is none.
packages='
run    gcc                      gcc                       gcc
run    libc6-dev                glibc                     glibc-devel
run    meson                    meson                     meson
run    ninja-build              ninja                     ninja-build
run    pkgconf                  pkgconf                   pkgconf-pkg-config
run    ca-certificates          ca-certificates           ca-certificates
run    libjson-c-dev            json-c                    json-c-devel
run    libexpat1-dev            expat                     expat-devel
run    libpcre2-dev             pcre2                     pcre2-devel
run    libutf8proc-dev          libutf8proc               utf8proc-devel
run    libcurl4-openssl-dev     curl                      libcurl-devel
run    libssl-dev               openssl                   openssl-devel
run    libxxhash-dev            xxhash                    xxhash-devel
run    libhwloc-dev             hwloc                     hwloc-devel
run    libedit-dev              libedit                   libedit-devel
run    libmicrohttpd-dev        libmicrohttpd             libmicrohttpd-devel
run    libjs-marked             -                         -
run    node-prismjs             -                         -
run    -                        npm                       npm
check  chromium                 chromium                  chromium
check  mandoc                   -                         mandoc
check  zsh                      zsh                       zsh
check  fish                     fish                      fish
run    glslc                    shaderc                   glslc
run    libvulkan-dev            vulkan-headers            vulkan-headers
check  libcmocka-dev            cmocka                    libcmocka-devel
check  ocl-icd-libopencl1       ocl-icd                   ocl-icd
check  openmpi-bin              openmpi                   openmpi
check  haproxy                  haproxy                   haproxy
check  python3-venv             python                    python3
check  -                        -                         libasan
check  -                        -                         libubsan
x86    qemu-user                qemu-user                 qemu-user
x86    gcc-aarch64-linux-gnu    aarch64-linux-gnu-gcc     gcc-aarch64-linux-gnu
x86    libc6-dev-arm64-cross    aarch64-linux-gnu-glibc   -
deb    dpkg-dev                 -                         -
npm    npm                      npm                       npm
'

# shellcheck source=scripts/vulkan.sh
source "$(dirname "${BASH_SOURCE[0]}")/vulkan.sh"

say() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
}

have() {
    command -v "$1" >/dev/null
}

is_installed() {
    case $1 in
    apt-get) [[ $(dpkg-query -W -f '${Status}' "$2" 2>/dev/null) == *'ok installed'* ]] ;;
    pacman) pacman -T "$2" >/dev/null ;;
    dnf) rpm -q --whatprovides "$2" >/dev/null ;;
    esac
}

# Installs what is missing from the groups named. It neither reads standard input nor writes
# standard output, which belong to the program that ./start runs.
install_packages() {
    local managers=(apt-get pacman dnf) column=0 row missing=() sudo=() install
    until have "${managers[column]}"; do
        if ((++column == ${#managers[@]})); then
            say "found no apt, pacman or dnf; scripts/packages.sh lists what the build needs"
            return
        fi
    done
    while read -ra row; do
        [[ ${row[0]:-} && " $* " == *" ${row[0]} "* && ${row[column + 1]} != - ]] || continue
        is_installed "${managers[column]}" "${row[column + 1]}" || missing+=("${row[column + 1]}")
    done <<<"$packages"
    ((${#missing[@]})) || return 0

    case ${managers[column]} in
    apt-get) install=(env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends) ;;
    pacman) install=(pacman -S --needed --noconfirm) ;;
    dnf) install=(dnf install -y) ;;
    esac
    if ((EUID != 0)); then
        if ! have sudo; then
            say "packages are missing; as root, run: ${install[*]} ${missing[*]}"
            return 1
        fi
        sudo=(sudo)
    fi
    say "installing with ${sudo:+sudo }${managers[column]}: ${missing[*]}"
    if [[ ${managers[column]} == apt-get ]]; then
        "${sudo[@]}" apt-get update -qq </dev/null >&2
    fi
    "${sudo[@]}" "${install[@]}" "${missing[@]}" </dev/null >&2
}

# Puts the npm packages named after $1 in build-tools/$1, unless they are there.
install_from_npm() {
    local folder=build-tools/$1
    shift
    [[ $(cat "$folder/installed" 2>/dev/null) != "$*" ]] || return 0
    npm install --prefix "$folder" --ignore-scripts --no-audit --no-fund --no-update-notifier "$@"
    echo "$*" >"$folder/installed"
}

# Sets up the build folder $1, or changes its options, with the remaining arguments.
configure() {
    local again=()
    have apt-get || install_from_npm web marked@18.2.1 prismjs@1.30.0 # only Debian packages both
    [[ ! -f $1/build.ninja ]] || again=(--reconfigure)
    meson setup "${again[@]}" -Dvulkan_prefix="$(shader_tools)" "$@"
}
