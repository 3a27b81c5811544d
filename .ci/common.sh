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

as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID == 0)) || as_root=(sudo "${as_root[@]}")

# Stages run side by side, so one may have to wait for another's installation.
install_packages() (
    flock 9
    missing=()
    for package in "$@"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    apt=("${as_root[@]}" apt-get -qq -o DPkg::Lock::Timeout=300)
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null 2>&1 && return
    "${apt[@]}" update || true # the install fails if the lists are no use
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
) 9<.ci/setup

# Arguments: a name for the environment under $TOOLS, and its packages.
from_conda_forge() {
    micromamba create -q -y -p "$TOOLS/$1" --override-channels -c conda-forge "${@:2}"
}
