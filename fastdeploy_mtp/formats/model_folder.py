"""The names of the files in a model's folder."""

from pathlib import Path

from fastdeploy_mtp.formats.text_files import read_json

FASTDEPLOY_SCALES = "kv_cache_scale.json"
MTP_FOLDER = "mtp"
PROBE_FILE = "probe.safetensors"
SENTENCEPIECE_FILES = ("tokenizer.model", "sentencepiece.bpe.model")
TOKENIZER_FILES = ("tokenizer.json", *SENTENCEPIECE_FILES, "vocab.json")  # by preference
_WEIGHT_FILES = ("model.safetensors", "model_state.pdparams")  # likewise


def weight_files(folder: Path) -> list[Path]:
    listed = listed_weight_files(folder)
    return listed or _loose_weight_files(folder)


def _loose_weight_files(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("*.safetensors") if path.name != PROBE_FILE]
    return sorted(found or folder.glob("model*.pdparams"))


def listed_weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        shards = read_json(folder / f"{name}.index.json", required=False).get("weight_map", {})
        if files := {folder / each for each in shards.values()}:
            return sorted(files)
    return []
