"""The grid on a real Ray cluster, which never leaves loopback."""

import ipaddress
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest
from project import CHECKOUT, Project

from tffas.core.errors import UserError
from tffas.core.settings import Profile
from tffas.pipeline import cluster
from tffas.pipeline.cluster import ClusterSettings, private_ray, run_all
from tffas.pipeline.stage import Interrupted

LOCAL = ClusterSettings(address="local", gpus_per_run=0)
TRAIN = (sys.executable, "-m", "tffas.pipeline.stage", "train", "demo")


# Added to the copy's loop: the first run to save a checkpoint takes the file `stall`, and hangs.
STALL_ONCE = """
import contextlib, os
SECONDS_BETWEEN_SAVES, _save, _load = 0, save_checkpoint, load_checkpoint

def save_checkpoint(*arguments):
    _save(*arguments)
    with contextlib.suppress(FileNotFoundError):
        os.rename("stall", f"stalled.{os.getpid()}")
        time.sleep(300)

def load_checkpoint(*arguments):
    history = _load(*arguments)
    Path("resumed").write_text(str(history.step))
    return history
"""


def is_loopback(address):
    return ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback


def test_our_own_ray_is_private_and_does_not_retry_a_mistake(tmp_path):
    driver = os.getpid()
    earlier = {each.laddr for each in psutil.Process().net_connections()}  # as to the model hub

    def task():
        family = [psutil.Process(driver), *psutil.Process(driver).children(recursive=True)]
        pids, sockets = {process.pid for process in family}, psutil.net_connections()
        with Path("attempts").open("a") as file:
            file.write("once")
        raise UserError({each.laddr for each in sockets if each.pid in pids} - earlier)

    with chdir(tmp_path), pytest.raises(UserError) as caught:
        run_all(task, [()], LOCAL)
    (addresses,) = caught.value.args
    assert type(caught.value) is UserError
    assert len(addresses) >= 4 and all(map(is_loopback, addresses))
    assert (tmp_path / "attempts").read_text() == "once"


def test_a_run_whose_kernel_died_is_tried_again(tmp_path):
    def task():
        if not Path("died").exists():
            Path("died").touch()
            raise Interrupted("out of memory")
        Path("finished").touch()

    with chdir(tmp_path):
        run_all(task, [()], LOCAL)
    assert (tmp_path / "finished").exists()


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install .*\[cluster\]"):
        run_all(print, [()], LOCAL)


@pytest.fixture(scope="module")
def serial(tmp_path_factory, tiny_backbone):
    """A project whose two runs were trained one after the other."""
    from tffas.data.depth import depth
    from tffas.data.prepare import prepare
    from tffas.data.scan import scan
    from tffas.pipeline.caption import caption
    from tffas.text.paraphrase import paraphrase

    project = Project.copy(tmp_path_factory.mktemp("project"))
    method = {"class": "tffas.methods.tffas.TfFas", "recipe": "compact", "backbone": tiny_backbone}
    method |= {"blocks": 2, "batch": 2, "steps": 15, "score_every": 5, "simclr_width": 8}
    project.set(
        {
            "demo.scan": {"portraits": "orl", "people": 4, "photos": 2},
            "demo.caption.model": tiny_backbone,
            "demo.train.holdout": 0.0,
            "demo.train.methods": {"tffas": method},
            "demo.train.protocols": {
                "one": {"sources": ["webcam", "phone"], "target": "kiosk"},
                "two": {"sources": ["phone", "kiosk"], "target": "laptop"},
            },
        }
    )
    loop = project.root / "tffas/training/loop.py"
    loop.write_text(loop.read_text() + STALL_ONCE)
    for stage in (scan, prepare, paraphrase, caption, depth):
        stage(Profile("demo", project.root))
    project.run(*TRAIN)
    return project


def scores_of(project):
    folders = project.table("runs.csv").folder
    return {folder: pd.read_csv(project.outputs / folder / "scores.csv") for folder in folders}


def wait_for(find, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def two_nodes():
    """The address of a cluster, whose token is in the environment meanwhile."""
    with private_ray():
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1, resources={"TPU": 0})
            yield nodes.address
        finally:
            nodes.shutdown()


def test_two_nodes_give_the_serial_scores_though_a_worker_is_killed(serial, two_nodes):
    expected, project = scores_of(serial), Project(serial.root)
    for made in ("runs", "store/text", "store/clip"):
        shutil.rmtree(project.outputs / made)
    project.set({"demo.cluster.address": two_nodes})
    (project.root / "stall").touch()

    with project.start(*TRAIN, stderr=subprocess.PIPE, text=True) as stage:
        wait_for(lambda: any(project.root.glob("stalled.*")) or stage.poll() is not None)
        assert stage.poll() is None, stage.communicate()[1]
        kernel = psutil.Process(int(next(project.root.glob("stalled.*")).suffix[1:]))
        assert kernel.parent() in psutil.Process().children(recursive=True)
        kernel.parent().kill()
        wait_for(lambda: has_ended(kernel), seconds=5)
        printed = stage.communicate()[1]

    assert stage.returncode == 0, printed[-4000:]
    assert (project.root / "resumed").read_text() == "5"
    found = scores_of(project)
    assert list(found) == list(expected) and len(found) == 2
    for folder in expected:
        pd.testing.assert_frame_equal(found[folder], expected[folder], check_exact=True)


# ---- The guide's own commands --------------------------------------------------------------------

# Ray's own command, kept from asking cloud providers where it is.
RAY = """
import sys
from unittest.mock import patch
from types import SimpleNamespace
from ray.scripts import scripts
# A second node may join, while all the rest of Ray stays on loopback.
scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": 1})
sys.argv += ['--resources={"TPU": 0}', '--object-store-memory=100000000'] * (sys.argv[1] == "start")
with patch("ray._private.node.Node.start_api_server"):
    sys.exit(scripts.main())
"""
# In place of the pipeline: one task on the cluster, once both nodes are there.
DVC = """
import os, pathlib, time
from tffas.core.errors import plain_errors
from tffas.pipeline.cluster import ClusterSettings, connected, run_all
with plain_errors():
    with connected("auto") as ray:
        while len(ray.nodes()) < 2:
            time.sleep(0.2)
    task = lambda: pathlib.Path("done").write_text(repr(os.environ["CUDA_VISIBLE_DEVICES"]))
    run_all(task, [()], ClusterSettings(address="auto", gpus_per_run=0))
"""


@pytest.fixture
def shell():
    """Runs a script on loopback, with a home of its own. Afterwards ends all that it started."""
    home = Path(tempfile.mkdtemp())  # short, for Ray's sockets
    programs = {"ray": f"#!{sys.executable}{RAY}", "dvc": f"#!{sys.executable}{DVC}"}
    programs["srun"] = '#!/bin/sh\nshift 3\nexec "$@"'
    programs |= {
        "hostname": "#!/bin/sh\necho 127.0.0.1",
        "activate": f"PATH={home}/.venv/bin:$PATH",
    }
    (home / ".venv/bin").mkdir(parents=True)
    for name, text in programs.items():
        (home / ".venv/bin" / name).write_text(text)
        (home / ".venv/bin" / name).chmod(0o700)
    environment = {name: value for name, value in os.environ.items() if "RAY" not in name}
    environment |= {"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_USAGE_STATS_ENABLED": "0"}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "SLURM_JOB_NUM_NODES": "2"}
    environment["SLURM_CPUS_PER_TASK"] = "1"

    def run(script):
        with (home / "log").open("w") as log:
            options = {"cwd": home, "env": environment, "stdout": log, "stderr": log}
            status = subprocess.run(["bash", "-c", script], timeout=240, **options).returncode
        return status, (home / "log").read_text(), home

    yield run
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("RAY_TMPDIR") == str(home):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    shutil.rmtree(home, ignore_errors=True)


@pytest.mark.long
@pytest.mark.parametrize("number", [0, 1], ids=["by hand", "slurm"])
def test_the_guides_commands_start_a_cluster_that_trains(number, shell):
    page = "".join(
        cell.source for cell in nbformat.read(CHECKOUT / "nbs/guide/papers.ipynb", 4).cells
    )
    script = [
        each for each in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) if "ray start" in each
    ][number]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    status, printed, home = shell(script.replace("HEAD", "127.0.0.1").replace("6379", str(port)))
    assert status == 0 and (home / "done").read_text() == "''", printed

    status, printed, _ = shell(f"source .venv/bin/activate; RAY_AUTH_TOKEN={'0' * 64} dvc repro")
    assert status == 1 and "auth_token" in printed and "Traceback" not in printed, printed
