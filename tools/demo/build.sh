#!/usr/bin/env bash
# Makes models/demo.gguf from a checkpoint of train.py, and prints the perplexity of every recipe.
# Arguments: the folder of books, and the checkpoint's folder, which also takes the other files.
set -euo pipefail
books=$1 work=$2
root=$(dirname "$0")/../..
rorqual=$root/build/rorqual

score() {
    printf '%-20s' "$1"
    "$rorqual" perplexity -m "$work/$1.gguf" --text "$work/held-out.txt" --backend cpu
}

"${PYTHON:-python3}" "$root/tools/demo/evaluate.py" "$books" "$work"
"$rorqual" convert "$work" --name "rorqual demo (a toy)" --out "$work/f32.gguf"
"$rorqual" imatrix -m "$work/f32.gguf" --text "$work/calibration.txt" --out "$work/imatrix.gguf"
score f32
for recipe in q8 mxfp4 q4 q2-q4 q2; do
    "$rorqual" quantize -m "$work/f32.gguf" --recipe "$recipe" --out "$work/$recipe.gguf"
    score "$recipe"
done
for recipe in q4 q2-q4 q2; do
    "$rorqual" quantize -m "$work/f32.gguf" --recipe "$recipe" --imatrix "$work/imatrix.gguf" \
        --out "$work/$recipe-imatrix.gguf"
    score "$recipe-imatrix"
done
cp "$work/q4-imatrix.gguf" "$root/models/demo.gguf"
