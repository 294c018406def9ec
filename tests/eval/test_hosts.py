"""An evaluation shared between two processes on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest
from helpers import ROOT

HOST = """
import sys, audex_jax, eval
audex_jax.common.hosts.join(sys.argv[1], 2, index := int(sys.argv[2]))
results = eval.run(
    audex_jax.load(dtype="float32"), ["One.", "Two words.", "Three."], grid={"temperature": [0.1]},
    out=sys.argv[3], judge=lambda samples, rate: f"host {index}", progress=False, batch_size=1,
)
print("heard:", *(utterance["transcript"] for utterance in results.runs[0]["utterances"]))
"""


@pytest.mark.ci_only
def test_two_hosts_share_the_work_and_both_get_the_results(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, address, str(index), tmp_path],
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=environment,
        )
        for index in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=400)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert all("heard: host 0 host 1 host 0" in output for output in outputs)
    utterances = json.loads((tmp_path / "results.json").read_text())["runs"][0]["utterances"]
    assert all((tmp_path / utterance["audio"]).stat().st_size > 1000 for utterance in utterances)
    assert not (tmp_path / ".hosts").exists()
