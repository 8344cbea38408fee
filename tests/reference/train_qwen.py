"""Trains a tiny Qwen3.5 with its MTP layer in torch, and records torch's drafts.

Random weights give a head no acceptance to lose, so this is what shows that ours is wired as a
trained one expects. Run it in an environment with torch and transformers 5.27:

    python -m tests.reference.train_qwen FOLDER

Then run benchmarks.models.acceptance on the folder, in the project's own environment.
"""

import argparse
import json
import sysconfig
import time
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny
from tests.reference.qwen_mtp import QwenMtp

CONFIG = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 224,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    "max_position_embeddings": 512,
    "mtp_num_hidden_layers": 1,
}
LENGTH, BATCH, PROMPTS, PROMPT_LENGTH, DEPTHS = 128, 8, 48, 64, 3


def drafts(model, head, token_ids):
    """The chain after the last token. A deeper draft takes the head's own last state."""
    embed, chain = model.model.embed_tokens, []
    hidden, following = model.model(token_ids[:, :-1]).last_hidden_state, token_ids[:, 1:]
    for _ in range(DEPTHS):
        state = head(embed(following), hidden)[:, -1:]
        chain.append(model.lm_head(state).argmax(-1))
        hidden, following = torch.cat([hidden, state], 1), torch.cat([following, chain[-1]], 1)
    return torch.cat(chain, 1)


def train(model, head, text, seconds):
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], weight_decay=0.01)
    started = time.monotonic()
    while (done := (time.monotonic() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 6e-3 * min(20 * done + 0.02, 1 - done)
        ids = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)]
        hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        ahead = head(model.model.embed_tokens(ids[:, 1:-1]), hidden[:, :-1])
        loss = cross_entropy(model.lm_head(hidden).mT, ids[:, 1:])
        (loss + 0.5 * cross_entropy(model.lm_head(ahead).mT, ids[:, 2:])).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.2f}")


@torch.no_grad()
def record(model, head, prompts):
    """Greedy answers, and the chain that torch drafts after each of their tokens."""
    ids, chains = prompts, []
    while ids.shape[1] < LENGTH:
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
        chains.append(drafts(model, head, ids))
    answers, chains = ids[:, PROMPT_LENGTH:].tolist(), torch.stack(chains, 1).tolist()
    return {"prompts": prompts.tolist(), "answers": answers, "chains": chains}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=4)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer.from_file(str(tiny.write_tokenizer(args.folder) / "tokenizer.json"))
    # Python's own library is text with structure. Prompts come from files that are held out.
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out, text = (
        torch.tensor(tokenizer.encode("".join(each.read_text()[:20_000] for each in part)).ids)
        for part in (files[::10], [each for index, each in enumerate(files) if index % 10])
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **CONFIG))
    head = QwenMtp(model.model)
    train(model, head, text, 60 * args.minutes)
    model.bfloat16().save_pretrained(args.folder)
    head.bfloat16().save_into(args.folder)
    starts = torch.randint(len(held_out) - PROMPT_LENGTH, (PROMPTS, 1))
    recorded = record(model.float(), head.float(), held_out[starts + torch.arange(PROMPT_LENGTH)])
    (args.folder / "reference.json").write_text(json.dumps(recorded))


if __name__ == "__main__":
    main()
