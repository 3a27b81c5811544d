"""Checks that the gguf package reads what rorqual writes, and decodes the same weights from it, and
that an importance matrix improves q2 on its own text.

Needs numpy and gguf. The arguments are the rorqual program, a model and a long text. What rorqual
decodes is read from a copy that it makes with the f32 recipe.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import gguf

# gguf 0.17 cannot open a file with MXFP4 in it.
RECIPES = [
    "q2",
    "q2-q4",
    "q4",
    "q8",
    *(["mxfp4"] if "MXFP4" in dir(gguf.GGMLQuantizationType) else []),
]

CALIBRATION = ("--window", "128", "--max-windows", "8")  # the start of the text
SCORED_TOKENS = 511


def run(*command: str | Path) -> None:
    subprocess.run([*command, "--threads", "1"], check=True)


def model_keys(file: Any) -> dict[str, Any]:
    """Without those that describe the file and not the model."""
    own = ("GGUF.", "quantize.", "general.file_type")
    return {key: field.contents() for key, field in file.fields.items() if not key.startswith(own)}


def check_model(rorqual: str, path: Path, keys: dict[str, Any], folder: Path) -> list[str]:
    run(rorqual, "quantize", "-m", path, "--recipe", "f32", "--out", folder / "decoded.gguf")
    file = gguf.GGUFReader(path)
    ours = {tensor.name: tensor.data for tensor in gguf.GGUFReader(folder / "decoded.gguf").tensors}
    faults = [] if model_keys(file) == keys else [f"{path.name}: the keys differ"]
    for tensor in file.tensors:
        is_table = tensor.tensor_type.name == "I32"
        theirs = tensor.data if is_table else gguf.dequantize(tensor.data, tensor.tensor_type)
        if not np.array_equal(theirs, ours.pop(tensor.name)):
            faults.append(f"{path.name}: {tensor.name} differs")
    types = sorted({tensor.tensor_type.name for tensor in file.tensors})
    print(f"{path.name}: compared {len(file.tensors)} tensors of {', '.join(types)}")
    return faults + [f"{path.name}: {name} is missing" for name in ours]


def check_importance(path: Path, model: Any) -> list[str]:
    """In each layer, every token reaches the same number of experts."""
    file = gguf.GGUFReader(path)
    found = {tensor.name: tensor.data for tensor in file.tensors}
    n_tokens = (
        file.fields["imatrix.chunk_count"].contents() * file.fields["imatrix.chunk_size"].contents()
    )
    n_uses = n_tokens * model.fields["deepseek4.expert_used_count"].contents()
    return [
        f"{path.name}: the entry for {tensor.name} is wrong"
        for tensor in model.tensors
        if "_exps" in tensor.name
        and (
            found[f"{tensor.name}.counts"].sum() != n_uses
            or found[f"{tensor.name}.in_sum2"].shape != (tensor.shape[2], tensor.shape[0])
        )
    ]


def divergences(rorqual: str, models: list[Path], text: Path, folder: Path) -> list[float]:
    """Of each later model's predictions from the first's, on tokens that the matrix came from.

    Medians, because a few tokens whose routing flips would decide a mean over so little text.
    """
    tokenize = [rorqual, "tokenize", "-m", str(models[0])]
    ids = subprocess.check_output(tokenize, input=text.read_bytes()).split()[:SCORED_TOKENS]
    ids_file, out = folder / "ids.txt", folder / "logits.npy"
    ids_file.write_bytes(b" ".join([b"0", *ids]))
    logs = []
    for model in models:
        run(rorqual, "logits", "-m", model, "--tokens-file", ids_file, "--out", out)
        logits = np.load(out).astype(np.float64)
        logs.append(logits - np.log(np.exp(logits).sum(1, keepdims=True)))
    return [float(np.median((np.exp(logs[0]) * (logs[0] - log)).sum(1))) for log in logs[1:]]


def main() -> int:
    rorqual, model, text = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    original = gguf.GGUFReader(model)
    keys = model_keys(original)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        imatrix, blind = folder / "imatrix.gguf", folder / "blind.gguf"
        run(rorqual, "imatrix", "-m", model, "--text", text, "--out", imatrix, *CALIBRATION)
        faults = check_importance(imatrix, original) + check_model(rorqual, model, keys, folder)
        source = (folder / "decoded.gguf").rename(folder / "f32.gguf")
        for recipe in RECIPES:
            out = folder / f"{recipe}.gguf"
            guide = [] if recipe in ("q8", "mxfp4") else ["--imatrix", str(imatrix)]
            run(rorqual, "quantize", "-m", source, "--recipe", recipe, "--out", out, *guide)
            faults += check_model(rorqual, out, keys, folder)
        run(rorqual, "quantize", "-m", source, "--recipe", "q2", "--out", blind)
        guided, unguided = divergences(rorqual, [source, folder / "q2.gguf", blind], text, folder)
    print(f"q2 diverges by {guided:.5f} with the importance matrix, and {unguided:.5f} without")
    if not guided < unguided:
        faults.append("the importance matrix does not improve q2")
    print(*faults, sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
