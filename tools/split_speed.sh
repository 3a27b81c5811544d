#!/usr/bin/env bash
# Two ranks against one, each on one CPU thread, at Flash's shape with few layers: a tensor split's
# decoding and a pipeline's prefill. Fails if either gains less than 1.5 times. It needs `make`,
# Open MPI, two idle cores, and 8 GB of memory and of disk.
#
# Usage: tools/split_speed.sh [FOLDER_FOR_MODELS [PROMPT_TOKENS]]
set -euo pipefail
build=$(dirname "$0")/../build
folder=${1:-}
prompt_tokens=${2:-3072}
if [[ -z $folder ]]; then
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
fi

# Four layers have one of each kind. The first two are alike, so a pipeline's halves are equal, as
# they nearly are with all 43.
for layers in 2 4; do
    [[ -f $folder/flash-$layers.gguf ]] ||
        "$build/synth_model" "$folder/flash-$layers.gguf" --shape flash --layers $layers \
            --share-experts &
done
wait

field() {
    sed -n "s/.*\"$1\": \([0-9.e+]*\).*/\1/p"
}

# Arguments: the split, the field of bench's result, and bench's options.
compare() {
    local bench=("$build/rorqual" bench --backend cpu --threads 1 --draft off --json "${@:3}")
    local one two
    one=$("${bench[@]}" | field "$2")
    two=$(mpirun --allow-run-as-root -np 2 "${bench[@]}" --split "$1" | field "$2")
    awk -v what="$1 $2" -v one="$one" -v two="$two" 'BEGIN {
        printf "%s: %.1f on one rank, %.1f on two: %.2f times\n", what, one, two, two / one
        exit !(one > 0 && two >= 1.5 * one)
    }'
}

status=0
compare tensor decode_tps -m "$folder/flash-4.gguf" --depth 8 --steps 32 || status=1
compare pipeline prefill_tps -m "$folder/flash-2.gguf" --depth "$prompt_tokens" --steps 1 || status=1
exit $status
