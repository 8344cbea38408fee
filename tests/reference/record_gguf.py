"""Converts the tiny checkpoints with llama.cpp's converter, into gguf/.

From the project's root, in an environment with torch, transformers and ml-dtypes:

    python -m tests.reference.record_gguf LLAMA_CPP_FOLDER [NAME ...]

The files get no tokenizer, because the converter takes only the ones that it knows.
"""

import sys
import tempfile
from pathlib import Path

from tests import tiny

SAVED = (
    *("deepseek_v3", "deepseek_v3-full-queries", "ernie4_5", "ernie4_5_moe", "gemma3", "gemma4"),
    *("gemma4_text-moe", "glm4_moe", "gpt_oss", "gpt_oss-mxfp4", "mistral", "mistral3", "phi3"),
    *("qwen3", "qwen3_5", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next", "smollm3"),
)


def record(name, scratch):
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    is_saved = name in SAVED
    folder = tiny.copy_saved_model(scratch, name) if is_saved else scratch / name
    if not is_saved:
        tiny.write_model(folder, name)
    settings = ModelBase.load_hparams(folder, False)
    converter = get_model_class(get_model_architecture(settings, ModelType.TEXT))
    # Our checkpoints mix dense layers with experts, which no published Qwen does.
    kinds = gguf.MODEL_TENSOR
    gguf.MODEL_TENSORS[converter.model_arch] += [kinds.FFN_GATE, kinds.FFN_UP, kinds.FFN_DOWN]
    output = tiny.REFERENCE / "gguf" / f"{name}.gguf"
    model = converter(
        folder, gguf.LlamaFileType.MOSTLY_BF16, output, eager=True, fuse_qkv=name == "llama"
    )
    getattr(model, "impl", model).set_vocab = lambda: None
    model.write()


if __name__ == "__main__":
    source, *names = sys.argv[1:]
    sys.dont_write_bytecode = True
    sys.path[:0] = [source, f"{source}/gguf-py"]
    with tempfile.TemporaryDirectory() as scratch:
        for each in names or [*SAVED, *tiny.CONFIGS]:
            record(each, Path(scratch))
