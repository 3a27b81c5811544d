# Sourced by each stage, so that any of them can be run alone and from anywhere.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
JOBS=${JOBS:-$(getconf _NPROCESSORS_ONLN)}
TOOLS=$PWD/build-tools # what .ci/setup took from conda-forge
PATH=$PATH:$TOOLS/python/bin:$TOOLS/cuda/bin
export JOBS TOOLS PATH

# Arguments: the preset, its folder, and options for CMake.
build_preset() {
    cmake --preset "$1" -DRORQUAL_WERROR=ON "${@:3}"
    cmake --build "$2" -j "$JOBS"
}
