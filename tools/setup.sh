#!/bin/sh
# Finds what a build lacks. `check` prints the line that installs it, and `install` runs that line.
#
#   tools/setup.sh check|install core|build|test
set -eu
action=$1 level=$2
PATH=$PATH:/opt/homebrew/bin:/usr/local/bin
system=$(uname -s)

has() {
    command -v "$1" >/dev/null 2>&1
}

has_compiler() {
    # macOS has a cc that only offers to install the real one.
    if [ "$system" = Darwin ]; then xcode-select -p >/dev/null 2>&1; else has_header stdio.h; fi
}

has_header() {
    includes=$(echo "${CMAKE_PREFIX_PATH:-/usr/local}:/opt/homebrew:" | sed 's|:|/include:|g')
    printf '#define PCRE2_CODE_UNIT_WIDTH 8\n#include <%s>\n' "$1" |
        CPATH=$includes${CPATH:-/usr/local/include} ${CC:-cc} -E -x c - >/dev/null 2>&1
}

# Arguments: the package's name in Debian, and in Homebrew (empty if macOS has it).
lack() {
    if [ "$system" = Darwin ]; then missing="$missing${2:+ $2}"; else missing="$missing $1"; fi
}

find_missing() {
    missing=
    { has_compiler && has make; } || lack build-essential ""
    has cmake || lack cmake cmake
    [ "$level" != core ] || return 0
    has_header json-c/json.h || lack libjson-c-dev json-c
    has_header pcre2.h || lack libpcre2-dev pcre2
    has_header xxhash.h || lack libxxhash-dev xxhash
    has_header event2/http.h || lack libevent-dev libevent
    [ "$level" != test ] || has_header cmocka.h || lack libcmocka-dev cmocka
    # Line editing and downloads are optional, so their absence alone stops nothing.
    if [ -n "$missing" ] || [ "$action" = install ]; then
        has_header histedit.h || lack libedit-dev ""
        has_header curl/curl.h || lack libcurl4-openssl-dev ""
        has_header openssl/evp.h || lack libssl-dev ""
    fi
}

install_line() {
    sudo=$([ "$(id -u)" = 0 ] || echo "sudo ")
    if [ "$system" = Darwin ]; then
        echo "brew install$missing"
    elif has apt-get; then
        echo "${sudo}apt-get update && ${sudo}apt-get install -y --no-install-recommends$missing"
    fi
}

find_missing
[ -n "$missing" ] || exit 0
line=$(install_line)
if [ "$action" = install ] && [ -n "$line" ]; then
    if [ "$system" = Darwin ] && ! has brew; then
        echo "rorqual needs Homebrew for$missing. Starting its installer, which asks first." >&2
        /bin/bash -c "$(curl -fsSL https://raw.githubusercontent.com/Homebrew/install/HEAD/install.sh)"
    fi
    printf 'rorqual needs some packages. Running:\n\n    %s\n\n' "$line" >&2
    # One unreachable package source fails the update, and the rest may well be enough.
    DEBIAN_FRONTEND=noninteractive sh -c "$(echo "$line" | sed 's/ && /; /')" || true
fi
action=check
find_missing
[ -n "$missing" ] || exit 0
line=$(install_line)
if [ -n "$line" ]; then
    printf 'rorqual needs some packages. Run this, then make again:\n\n    %s\n\n' "$line" >&2
else
    echo "rorqual needs your system's equivalents of these Debian packages:$missing" >&2
fi
exit 1
