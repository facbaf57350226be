import socket
import sys

import pytest
import torch

from tests.run.two_ranks import one_update
from tests.toys import python


def test_two_real_ranks_on_loopback(tmp_path):
    """One launch serves all the claims, because starting ranks takes longer than they do."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    python("-m", "torch.distributed.run", *launch, "tests/run/two_ranks.py", tmp_path, env=loopback)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))

    assert not torch.equal(first["replay"], second["replay"]), "each rank has its own environments"
    for name in ("killed", "alone", "learner"):
        assert torch.equal(first[name], second[name]), "the ranks hold identical weights"
    for name in ("dqn", "mean", "learned"):
        assert first[name].numpy() == pytest.approx(one_update(name, [0, 1, 2, 3]).numpy(), abs=1e-6), name
        assert first[name].numpy() != pytest.approx(one_update(name, [0, 1, 0, 1]).numpy(), abs=1e-4)
    assert first["score"] >= 200

    assert (first["killed-from"], first["alone-from"]) == (404, 4), "the restart began at the last checkpoint"
    assert torch.equal(first["killed"], first["alone"])
    episodes = (tmp_path / "killed/episodes.csv").read_text()
    assert episodes == (tmp_path / "alone/episodes.csv").read_text()
    assert 600 < sum(int(row.split(",")[2]) for row in episodes.splitlines()[1:]) <= 800, "one log has both ranks"
