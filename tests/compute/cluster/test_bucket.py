"""A conversion from one folder of a bucket to another, while workers fail."""

import os
import shutil
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch

from support.buckets import Minio
from support.daemons import wait_until
from support.tiny_llama import llama, load_whole

pytestmark = [
    pytest.mark.reference,
    pytest.mark.skipif(not shutil.which("minio"), reason="minio is not installed"),
]


def write_zero(weights, folder, ranks=2):
    """Stage 3, as DeepSpeed lays it out: each rank has its share of every parameter, end to end."""
    os.makedirs(f"{folder}/global_step1")
    Path(folder, "latest").write_text("global_step1")
    model = {"module": {key: torch.empty(0) for key in weights}, "ds_version": "0.20.3"}
    model |= {"param_shapes": [{key: weight.shape for key, weight in weights.items()}]}
    model |= {"buffer_names": [], "shared_params": {}}
    for rank in range(ranks):
        flat = torch.cat([weight.flatten().chunk(ranks)[rank] for weight in weights.values()])
        adam = {"state": {0: {"exp_avg": flat / 2}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        stem = f"{folder}/global_step1/zero_pp_rank_{rank}_mp_rank_00"
        state["optimizer_state_dict"] = adam
        torch.save({"optimizer_state_dict": state}, stem + "_optim_states.pt")
        torch.save(model, stem + "_model_states.pt")


class Accidents:
    """Freezes the first worker that uploads a part, and kills the second."""

    def __init__(self, workers):
        self.workers, self.victims, self._lock = workers, [], threading.Lock()

    def __call__(self, request):
        if request.command != "PUT" or "partNumber" not in request.path:
            return False
        with self._lock:
            for pid in set(self.workers) - set(self.victims) if len(self.victims) < 2 else ():
                ports = [each.laddr.port for each in psutil.Process(pid).net_connections()]
                if request.client_address[1] in ports:
                    os.kill(pid, signal.SIGKILL if self.victims else signal.SIGSTOP)
                    self.victims.append(pid)
        return False


def test_zero_becomes_a_model_while_one_worker_dies_and_another_freezes(new_daemon, tmp_path):
    model = llama()
    model.save_pretrained("base")
    write_zero(model.state_dict(), "zero")
    os.mkdir("store")
    with Minio(tmp_path / "store") as store:
        store.upload("zero", "zero")
        settings = {"GRAFTD_CLUSTER_MIN_BYTES": "0", "GRAFTD_CLUSTER_TIMEOUT": "8"}
        daemon = new_daemon(**store.settings | settings)
        how = ["--like", "base", "--dtype", "bfloat16", "--shard", "2KB"]
        daemon.run("zero", "export", "model", "local/", *how)

        def workers():
            return [w["pid"] for w in daemon.json("daemon", "status")["cluster"]["workers"]]

        daemon.run("daemon", "cluster", "start", "--workers", "3")
        store.meddle = accidents = Accidents(workers())
        try:
            daemon.run(f"{store.url}/zero/", "export", "model", f"{store.url}/out/", *how)
            frozen, killed = accidents.victims
            assert not {frozen, killed} & set(workers())
        finally:
            os.kill(accidents.victims[0], signal.SIGCONT)
        wait_until(lambda: frozen in workers(), 60)  # it has finished its old task, and is back
        assert store.contents("out") == {f.name: f.read_bytes() for f in Path("local").iterdir()}
        assert store.open_uploads() == []
        loaded = load_whole(store.download("out", "converted"))
        assert "dummy-secret" not in daemon.log()
    assert len(list(Path("converted").glob("*.safetensors"))) > 3
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
