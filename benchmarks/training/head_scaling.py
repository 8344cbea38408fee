"""Held-out acceptance against the amount of generated text, from a train-mtp state folder.

Each head starts from nothing, and makes two passes over its share of the text.
"""

import argparse
import itertools
from pathlib import Path

from fastdeploy_mtp.training.environment import prepare_process

PASSES = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--state", type=Path, required=True)
    parser.add_argument("--tokens", type=int, nargs="+", required=True)
    parser.add_argument("--num-threads", type=int)
    args = parser.parse_args()

    prepare_process(args.num_threads)
    from fastdeploy_mtp.config import EngineConfig
    from fastdeploy_mtp.formats.text_files import read_json
    from fastdeploy_mtp.loader.model_files import ModelFiles
    from fastdeploy_mtp.models.vocabulary import read_embeddings
    from fastdeploy_mtp.training.corpus import Corpus, count_tokens
    from fastdeploy_mtp.training.trainer import Trainer

    files, corpus = ModelFiles(EngineConfig(args.model)), Corpus(args.state)
    embeddings = read_embeddings(files.checkpoint, files.config)
    tapped_layers = read_json(args.state / "progress.json").get("tapped_layers", ())
    training = corpus.select(held_out=False)
    for tokens in args.tokens:
        chats = training[:: max(1, round(count_tokens(training) / tokens))]
        trainer = Trainer(files.config, *embeddings, chats, tapped_layers)
        rows, most, steps = 0, PASSES * count_tokens(chats), itertools.count()
        while rows < most:
            rows += trainer.step(next(steps), rows / most)[0]
        rates = trainer.evaluate(corpus.select(held_out=True)).by_depth
        print(f"{count_tokens(chats):,} tokens:", *(f"{rate:.1%}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
