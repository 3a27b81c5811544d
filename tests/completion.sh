#!/usr/bin/env bash
# The man page and the completion scripts of an installation, in the real shells.
#
#   tests/completion.sh PREFIX
# shellcheck disable=SC2317 # complete_in_* are called by name
set -euo pipefail
share=$1/share rorqual=$1/bin/rorqual
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export HOME=$scratch
touch weights.gguf
mkdir store

# Each prints what its shell offers at the end of a line.
complete_in_bash() {
    # shellcheck disable=SC1091
    source "$share/bash-completion/completions/rorqual"
    read -ra COMP_WORDS <<<"${1/=/ = }"
    [[ $1 != *' ' ]] || COMP_WORDS+=('')
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    _rorqual || true
    printf '%s\n' "${COMPREPLY[@]}"
}

complete_in_fish() {
    # shellcheck disable=SC2016
    fish --no-config -c 'source $argv[1]; complete -C $argv[2]' \
        "$share/fish/vendor_completions.d/rorqual.fish" "$1" | cut -f 1
}

# zsh completes only in its line editor, so it gets a terminal, and a key that inserts every match.
complete_in_zsh() {
    cat >.zshrc <<END
fpath=("$share"/zsh/*(/) \$fpath)
autoload compinit && compinit -u
insert_all() { _main_complete; compstate[insert]=all; compstate[list]= }
zle -C all complete-word insert_all
zle-line-init() { LBUFFER='$1'; zle all; print -r -- \$BUFFER >completed; BUFFER=exit; zle accept-line }
zle -N zle-line-init
END
    zsh -fc 'zmodload zsh/zpty; zpty shell zsh -di; zpty -r shell >/dev/null; true'
    tr ' ' '\n' <completed
}

status=0
# Arguments: a line, a word that must be offered, and one that must not.
check() {
    local shell offered
    for shell in bash zsh fish; do
        offered=$("complete_in_$shell" "$1" | sed 's|/$||; s|=$||; s|.*=||')
        if ! grep -qxe "$2" <<<"$offered" || grep -qxe "$3" <<<"$offered"; then
            echo "$shell should offer $2 and not $3 after '$1', but offers: ${offered//$'\n'/ }"
            status=1
        fi
    done
}

check 'rorqual s' serve store
check 'rorqual --t' --temp --trace
check 'rorqual serve --p' --port --prompt
check 'rorqual serve --backend c' cuda chat
check 'rorqual --effort=h' high low
check 'rorqual pull d' dspark demo
check 'rorqual bench -m d' demo dspark
check 'rorqual -m w' weights.gguf store
check 'rorqual --kv-disk-dir ' store weights.gguf

warnings=$(LC_ALL=C MANWIDTH=200 man --warnings -M "$share/man" rorqual 2>&1 >manual)
[[ -z $warnings ]] || { echo "$warnings" && status=1; }
for command in $("$rorqual" --help | sed -n '/^Commands:/,/^Each/s/^  \([a-z]*\) .*/\1/p'); do
    "$rorqual" "$command" --help | grep -oe '--[a-z][a-z-]*'
done | sort -u >options
grep -qxe --port options
while read -r option; do
    grep -qwe "$option" manual || { echo "the man page lacks $option" && status=1; }
done <options
exit "$status"
