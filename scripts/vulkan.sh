# shellcheck shell=bash
# The shader compiler and the software driver, from conda-forge where the distribution's are too old.
# packages.sh includes this.

# Puts the conda-forge packages named after $1 in build-tools/$1, unless they are there.
install_from_conda() {
    local folder=$PWD/build-tools/$1 tool
    shift
    [[ $(cat "$folder/installed" 2>/dev/null) != "$*" ]] || return 0
    for tool in micromamba mamba conda; do
        have "$tool" || continue
        say "installing with $tool: $*"
        rm -rf "$folder"
        "$tool" create -qy -p "$folder" --override-channels -c conda-forge "$@" </dev/null >&2 || return
        echo "$*" >"$folder/installed"
        return
    done
    return 1
}

has_fast_shader_tools() {
    glslc --target-env=vulkan1.3 -DMATRIX -DDOT -o /dev/null src/backend/vulkan/shaders/map.comp &&
        echo 'VkCooperativeMatrixPropertiesKHR known;' |
        cc -fsyntax-only -include vulkan/vulkan_core.h -x c -
} &>/dev/null

# Prints the value for -Dvulkan_prefix.
shader_tools() {
    if has_fast_shader_tools; then
        return
    elif install_from_conda shaders shaderc 'spirv-tools>=2026.3' libvulkan-headers; then
        echo "$PWD/build-tools/shaders"
    else
        say "the fast GPU shaders will be missing: they need glslc and Vulkan headers of 2025 or" \
            "later, or micromamba or conda to fetch those; install one, delete build/ and run again"
    fi
}

# The tests run matrix shapes that lavapipe does not list, which this version is known to compute.
install_lavapipe() {
    install_from_conda lavapipe mesa-lavapipe=26.2.3 vulkan-validation-layers libvulkan-loader ||
        say "the Vulkan tests will be skipped: micromamba or conda must fetch their driver, lavapipe"
}
