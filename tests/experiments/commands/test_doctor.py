import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from tests.end_to_end.test_launch import srun
from tests.support.running import chestlab, succeed

DOCTOR = ["doctor", "--profile", "smoke", "--hardware.accelerator", "cpu"]


def statuses(printed):
    return {
        line.split()[1]: line.split()[0] for line in printed.splitlines() if line.startswith(("ok", "note", "FAIL"))
    }


def test_a_sound_machine_passes_every_check():
    passed = dict.fromkeys(["versions", "driver", "collective", "cache", "weights", "W&B"], "ok")
    assert statuses(succeed(*DOCTOR)) == passed | {"devices": "note"}


def test_a_cache_that_cannot_be_written_and_a_missing_checkpoint_fail(tmp_path):
    (tmp_path / "file").touch()
    outcome = chestlab(*DOCTOR, "--data.cache", tmp_path / "file/cache", "--network.checkpoint", tmp_path / "none.pt")
    assert (outcome.code, outcome.err) == (1, "Error: These checks failed: cache, weights.\n")


def test_published_weights_on_a_node_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    options = ["--hardware.accelerator", "cpu", "--network.backbones", "resnet18.a1_in1k"]
    assert statuses(succeed("doctor", *options))["weights"] == "note"
    assert "timm/resnet18.a1_in1k is not here and cannot be fetched" in chestlab("doctor", "finetune", *options).out
    for name in ("refs/main", "snapshots/abc/model.safetensors"):
        (file := tmp_path / "models--timm--resnet18.a1_in1k" / name).parent.mkdir(parents=True)
        file.write_text("abc")
    assert statuses(succeed("doctor", "finetune", *options))["weights"] == "ok"


class KnowsOneKey(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        is_known = "YXBpOjEx" in self.headers.get("Authorization", "")  # api:11... in base 64
        viewer = {"id": "1", "entity": "team", "username": "someone", "flags": "{}", "teams": {"edges": []}}
        body = json.dumps({"data": {"viewer": viewer}}).encode()
        self.send_response(200 if is_known else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(("key", "status"), [("1" * 40, "ok"), ("0" * 40, "note"), ("", "note")])
def test_the_wandb_login(tmp_path, monkeypatch, key, status):
    with ThreadingHTTPServer(("127.0.0.1", 0), KnowsOneKey) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": key}
        for name, value in (env | {"NETRC": str(tmp_path / "netrc")}).items():
            monkeypatch.setenv(name, value)
        printed = succeed(*DOCTOR, "--wandb", "lab")
        server.shutdown()
    assert statuses(printed)["W&B"] == status, printed


@pytest.mark.slow
def test_a_collective_on_two_devices(capfd):
    succeed(*DOCTOR, "--devices", 2)
    log = capfd.readouterr().out
    assert log.count("2 ranks summed 16 MB over gloo") == log.count("gloo uses lo") == 1


@pytest.mark.slow
def test_under_srun_the_leader_reports_another_nodes_fault(tmp_path):
    (tmp_path / "file").touch()
    with ExitStack() as stack:
        jobs = srun(stack, [DOCTOR, [*DOCTOR, "--data.cache", tmp_path / "file/cache"]])
        assert [job.finish() for job in jobs] == [1, 1]
    assert "FAILED cache      Rank 1: " in jobs[0].log
    assert jobs[1].log == ""
