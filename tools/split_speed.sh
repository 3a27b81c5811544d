#!/usr/bin/env bash
# Two ranks against one, each on one CPU thread, at Flash's shape with few layers: a tensor split's
# decoding and a pipeline's prefill. One rank and two take turns, since a machine's speed drifts.
# Fails if either's median gain is less than 1.5. It needs `make`, Open MPI, two idle cores, and
# 8 GB of memory and of disk.
#
# Usage: tools/split_speed.sh [FOLDER_FOR_MODELS [PROMPT_TOKENS [ROUNDS]]]
set -euo pipefail
build=$(dirname "$0")/../build
folder=${1:-}
prompt_tokens=${2:-4096} # the longest step of two CPU ranks, of which longer prompts consist
rounds=${3:-3}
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
    local round one two
    for ((round = 0; round < rounds; round++)); do
        one=$("${bench[@]}" | field "$2")
        two=$(mpirun --allow-run-as-root -np 2 "${bench[@]}" --split "$1" | field "$2")
        awk -v one="$one" -v two="$two" 'BEGIN { print (one > 0 ? two / one : 0), one, two }'
    done | sort -g | awk -v what="$1 $2" '
        { gains[NR] = $1; printf "%s: %.1f on one rank, %.1f on two: %.2f times\n", what, $2, $3, $1 }
        END {
            median = gains[int((NR + 1) / 2)]
            printf "%s: median %.2f times\n", what, median
            exit !(median >= 1.5)
        }'
}

status=0
compare tensor decode_tps -m "$folder/flash-4.gguf" --depth 8 --steps 32 || status=1
compare pipeline prefill_tps -m "$folder/flash-2.gguf" --depth "$prompt_tokens" --steps 1 || status=1
exit $status
