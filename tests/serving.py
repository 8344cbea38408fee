"""Starts real servers for tests."""

import contextlib
import re
import subprocess
import sys

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.tiny import SMOLLM2

SERVER = [sys.executable, "-m", "fastdeploy_mtp.entrypoints.openai.api_server"]


@contextlib.contextmanager
def serving(*flags, model=SMOLLM2, api_key="none", **options):
    command = [*SERVER, "--model", model, "--port", "0", "--served-model-name", "m", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            process.start_log = ""
            while not (url := re.search(r"http://127[\d.:]+", process.start_log)):
                process.start_log += (line := process.stderr.readline())
                assert line, process.start_log
            with openai.OpenAI(base_url=f"{url[0]}/v1", api_key=api_key, max_retries=0) as client:
                yield client, url[0], process
        finally:
            process.terminate()


def read_metrics(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {sample.name.removeprefix("fastdeploy:"): sample.value for sample in samples}


def health(url):
    return httpx.get(f"{url}/health").status_code


def child(process, role):
    children = psutil.Process(process.pid).children(recursive=True)
    [found] = [each for each in children if f"fastdeploy_mtp.{role}" in each.cmdline()]
    return found
