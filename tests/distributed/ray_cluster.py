"""A real Ray cluster of two nodes, each in a network namespace that reaches only the other."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HOSTS = "10.77.0.1", "10.77.0.2"
RAY = Path(sys.executable).with_name("ray")


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Cluster:
    def __init__(self, stack):
        self.names = [f"fdmtp-{os.getpid()}-{node}" for node in range(2)]
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        self.environment = {
            **os.environ,
            "RAY_ADDRESS": f"{HOSTS[0]}:6379",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": self._folder,
            "TMPDIR": self._folder,
        }
        for node, name in enumerate(self.names):
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            stack.callback(self.kill, node)
        peer = ["peer", "name", "wire", "netns", self.names[1]]
        ip("-n", self.names[0], "link", "add", "name", "wire", "type", "veth", *peer)
        for name, host in zip(self.names, HOSTS, strict=True):
            ip("-n", name, "address", "add", f"{host}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")

    def inside(self, node):
        return ["ip", "netns", "exec", self.names[node]]

    def start(self, node):
        """Each node has room for one worker."""
        head = ["--head", "--include-dashboard=false"]
        role = [f"--address={HOSTS[0]}:6379"] if node else head
        sizes = ["--num-cpus=1", f"--object-store-memory={80 << 20}"]
        command = [*self.inside(node), RAY, "start", *role, f"--node-ip-address={HOSTS[node]}"]
        with open(Path(self._folder) / f"node-{node}.log", "w+") as log:
            done = subprocess.run([*command, *sizes], env=self.environment, stdout=log, stderr=log)
            assert not done.returncode, Path(log.name).read_text()

    def processes(self, node):
        """Only what was started in its namespace can be there."""
        return [int(word) for word in ip("netns", "pids", self.names[node]).split()]

    def kill(self, node):
        for process in self.processes(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(process).kill()

    def set_link(self, state):
        ip("-n", self.names[1], "link", "set", "wire", state)


@contextlib.contextmanager
def two_nodes():
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack)
        cluster.start(0)
        cluster.start(1)
        yield cluster
