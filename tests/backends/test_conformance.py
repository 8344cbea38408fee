"""The conformance suite on cpu and portable, and larger cases than `check-backend` runs."""

import numpy as np
import pytest

from fastdeploy_mtp import conformance
from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import FP8, INT8, EngineConfig
from fastdeploy_mtp.conformance import attention, layers, sampling
from tests.support import command, every_check, run_check


@every_check
def test_conformance(backend, check):
    run_check(backend, check)


@pytest.mark.parametrize("kv_type", [None, INT8, FP8])
def test_a_whole_prompt_attends_at_once(backend, kv_type):
    attention.causal(backend, kv_type, rows=275)


def test_larger_cases(backend):
    for gated in (False, True):
        layers.products(backend, 16, gated, rounds_twice=False)
    attention.extremes(backend, rows=260)
    sampling.draws(backend, each=40)
    sampling.ranking(backend, each=40)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_product_is_independent_of_other_rows_and_threads(backend, device, bits):
    if not backend.exact:
        pytest.skip("this back end does not promise exactness")
    rng = np.random.default_rng(0)
    matrix, x = backend.matrix(rng.normal(size=(200, 333)), bits=bits), rng.normal(size=(70, 333))
    together = layers.multiply(backend, x, matrix, 200)
    for count in range(1, 15):
        threaded = create_backend(EngineConfig("unused", num_threads=1 + count % 5, **device))
        assert np.array_equal(layers.multiply(threaded, x[-count:], matrix, 200), together[-count:])


def test_the_command_checks_the_default_back_end():
    result = command("check-backend")
    assert result.returncode == 0
    assert result.stdout.startswith("cpu (")
    assert result.stdout.endswith(f"{len(conformance.CHECKS)} ok, 0 failed, 0 skipped\n")


def test_a_false_claim_of_exactness_fails(capsys):
    backend = create_backend(EngineConfig("unused", backend="portable"))
    backend.exact, product = True, backend.multiply
    backend.multiply = lambda rows, weights: product(rows, weights) * (1 + 1e-7 * len(rows))
    assert not conformance.print_table(backend, layers.CHECKS)
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert len(failed) == 3 and all(line.startswith("exact: ") for line in failed)


def test_collect_env_names_the_versions_and_the_back_end():
    report = dict(line.split(": ", 1) for line in command("collect-env").stdout.splitlines())
    assert report["paddlepaddle"].startswith("3.") and report["default back end"].startswith(
        "cpu ("
    )
