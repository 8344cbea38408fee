"""`fastdeploy-mtp train-mtp`, as users run it."""

import json
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.formats.versioned import write_whole
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.model_files import ModelFiles
from fastdeploy_mtp.loader.mtp_heads import open_trained_head
from fastdeploy_mtp.loader.plan import LoadPlan
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.self_chat.generator import SelfChat
from fastdeploy_mtp.training.corpus import Corpus
from fastdeploy_mtp.training.head import TrainableHead
from fastdeploy_mtp.worker.scoring import prefill
from tests import tiny
from tests.pictures import picture
from tests.support import COMMAND, InProcess, command, fixed_drafts


@pytest.mark.slow
def test_training_survives_ctrl_c_resumes_and_gives_a_head_that_drafts(tiny_model, tmp_path):
    arguments = ["train-mtp", "--model", tiny_model, "--output", tmp_path, "--max-minutes", "0.4"]
    arguments += ["-pp", "2"]
    for phase in (b"generating", b"step"):
        with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE) as process:
            shown = b""
            while shown.count(phase) < 2:
                more = process.stderr.read1()
                assert more, shown
                shown += more
            process.send_signal(signal.SIGINT)
            assert b"again to resume" in process.stderr.read()
        assert process.returncode == 130
    interrupted = json.loads((tmp_path / "state" / "progress.json").read_text())
    assert interrupted["steps"] > 0 and not (tmp_path / "config.json").exists()

    done = command(*arguments)
    assert "generating" not in done.stderr
    rates = [float(rate) / 100 for rate in re.findall(r"depth \d: ([\d.]+)%", done.stdout)]
    assert len(rates) == 4 and rates == sorted(rates, reverse=True) and rates[0] > 0.15
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format_version"], config["base_model"]) == (2, tiny_model.name)
    assert config["training"]["steps"] > interrupted["steps"]
    assert config["training"]["minutes"] < 0.5

    # The engine accepts first drafts about as often as training said that it would.
    engine = InProcess(tiny_model, speculative_config=fixed_drafts(1, tmp_path))
    for index, chat in enumerate(Corpus(tmp_path / "state").select(held_out=True)):
        prompt = chat.token_ids[: chat.answer_start].tolist()
        engine.finish(Request(index, prompt, Sampling(len(chat.token_ids) - len(prompt))))
    deltas = [delta for each in engine.deltas.values() for delta in each]
    served = sum(len(delta.accepted) for delta in deltas) / sum(
        delta.num_drafted for delta in deltas
    )
    assert served == pytest.approx(rates[0], abs=0.15)

    assert "after 1 layers" in done.stdout and "probe" not in command(*arguments).stdout
    drafts = {"model": str(tmp_path), "prune": True}
    plan = LoadPlan(
        EngineConfig.from_options(
            {"model": tiny_model, "pipeline_parallel_size": 2, "speculative_config": drafts}
        )
    )
    assert list(plan.probes) == [0]

    other = tiny.write_model(tmp_path / "other", seed=1)
    assert "another model" in command("train-mtp", "--model", other, "--output", tmp_path).stderr


def test_probes_alone_for_three_stages(tmp_path):
    model = tiny.write_model(tmp_path / "model", num_hidden_layers=3)
    flags = ["--output", tmp_path / "out", "--probe-only", "-pp", "3", "--max-minutes", "0.01"]
    done = command("train-mtp", "--model", model, *flags)
    [advice] = re.findall("--speculative-config '(.+)'", done.stdout)
    options = {"model": model, "pipeline_parallel_size": 3, "speculative_config": advice}
    assert list(LoadPlan(EngineConfig.from_options(options)).probes) == [0, 1]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["probe.safetensors"]


def test_training_from_a_prompt_file_holds_some_prompts_out(tiny_model, tmp_path):
    (tmp_path / "prompts.txt").write_text("apples\nbeans\ncorn\n")
    flags = ["--prompts", tmp_path / "prompts.txt", "--max-minutes", "0.02"]
    done = command("train-mtp", "--model", tiny_model, "--output", tmp_path / "head", *flags)
    assert "Phases: generate chats (1 s), train the head (1 s), measure" in done.stderr
    assert re.search(r"depth 4.*On 1 held-out prompts.* as fast as before.*took", done.stdout, re.S)
    assert not (tmp_path / "head" / "probe.safetensors").exists()
    drafts = json.dumps({"model": str(tmp_path / "head")})
    serve = f"fastdeploy-mtp serve --model {tiny_model} --speculative-config '{drafts}'"
    assert done.stdout.splitlines()[-1].strip() == serve
    corpus = Corpus(tmp_path / "head" / "state")
    trained, held_out = (
        {chat.token_ids[: chat.answer_start].tobytes() for chat in corpus.select(held_out=held)}
        for held in (False, True)
    )
    assert len(held_out) == 1 and 1 <= len(trained) <= 2 and not trained & held_out


@pytest.mark.slow
def test_training_on_images_skips_a_missing_one(tmp_path):
    def write_prompts(*names):
        question = {"type": "text", "text": "Describe it."}
        parts = ([{"type": "image", "path": str(tmp_path / name)}, question] for name in names)
        chats = ({"messages": [{"role": "user", "content": each}]} for each in parts)
        (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, chats)))

    picture(64, 64).save(tmp_path / "there.png")
    flags = ["--model", "HuggingFaceTB/SmolVLM-256M-Instruct", "--max-minutes", "0.3", "-pp", "1"]
    flags += ["--mm-processor-kwargs", '{"size": {"longest_edge": 512}}']
    flags += ["--prompts", tmp_path / "prompts.jsonl", "--output"]
    write_prompts("there.png", "gone.png")
    assert "error: prompt 2: image 1 cannot" in command("train-mtp", *flags, tmp_path / "a").stderr
    write_prompts("there.png", "there.png", "gone.png")
    done = command("train-mtp", *flags, tmp_path / "b")
    assert done.stderr.count("Skipping prompt 3") == 1 and "depth 4" in done.stdout
    assert all(chat.answer_start > 64 for chat in Corpus(tmp_path / "b" / "state").chats)


@pytest.mark.slow
def test_init_goes_on_from_a_head(tiny_model, tiny_head, tmp_path):
    model = read_model_config(tiny_model)
    head = TrainableHead(model, np.zeros(model.hidden_size), context=8, aux_layers=[0])
    head.load(stored := open_trained_head(tiny_head, model).trained)
    for name, weight in head.export().items():
        read = stored.checkpoint.weight if weight.ndim == 2 else stored.checkpoint.tensor
        assert np.array_equal(weight, read(name, *weight.shape))

    flags = ["train-mtp", "--model", tiny_model, "--output", tmp_path, "--max-minutes", "0.15"]
    assert "no MTP head is bundled" in command(*flags, "--init", "bundled").stderr
    done = command(*flags, "--init", tiny_head)
    after, before = map(float, re.search(r"depth 1: (.+)% \(was (.+)%\)", done.stdout).groups())
    assert after > before
    assert "another --init" in command(*flags).stderr


@pytest.mark.slow
def test_some_chats_go_on_for_several_turns(tmp_path):
    model = tiny.write_model(tmp_path)
    settings = tiny.CONFIGS["llama"] | {"max_position_embeddings": 2400}
    (model / "config.json").write_text(json.dumps(settings))
    config = EngineConfig(str(model))
    writer, chats = SelfChat(config, ModelFiles(config), None, 0), []
    while writer.chats_begun < 300:
        chats += writer.step(8)
    turn_ends = [np.count_nonzero(chat.token_ids == 258) for chat in chats]
    longest = chats[np.argmax(turn_ends)]
    assert max(turn_ends) >= 3 and len(longest.token_ids) > 1200
    # Earlier turns' states come from the prefix cache's slots.
    runner = InProcess(model).runner
    assert np.array_equal(longest.hidden, prefill(runner, longest.token_ids.tolist()).astype("f2"))


def test_a_head_and_a_training_state_of_version_1_still_work(tiny_model, tmp_path):
    old = shutil.copytree(tiny.REFERENCE / "head-v1", tmp_path / "old")
    before = json.loads((old / "config.json").read_text())["training"]
    engine = InProcess(tiny_model, backend="portable", speculative_config=fixed_drafts(1, old))
    engine.finish(Request(0, [1, 2, 3], Sampling(4)))
    assert engine.drafts[0] == {4: [229], 5: [96]}  # as under the code that wrote it

    def train(output, *flags):
        flags = ["--model", tiny_model, "--output", output, "--max-minutes", "0.06", *flags]
        assert command("train-mtp", *flags).returncode == 0
        return json.loads((output / "config.json").read_text())

    assert train(tmp_path / "tuned", "--init", old)["tapped_layers"] == [0]
    resumed = train(old)
    assert resumed["tapped_layers"] == []
    assert resumed["training"]["steps"] > before["steps"]


def test_training_never_writes_over_a_model(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    done = command("train-mtp", "--model", model, "--output", model)
    assert done.returncode == 2 and "config.json" in done.stderr
    assert not (model / "state").exists()


def test_a_full_disk_gives_one_line_and_leaves_no_part(tmp_path):
    (tmp_path / "head.partial").symlink_to("/dev/full")
    with pytest.raises(InputError, match=r"cannot write .*head: No space left on device"):
        write_whole(tmp_path / "head", b"weights")
    assert not list(tmp_path.iterdir())
