"""A scratch copy of the checkout, in which a test may change settings and run the pipeline."""

import os
import re
import shutil
import subprocess
import sys
from functools import reduce
from pathlib import Path

import nbformat
import pandas as pd
from ruamel.yaml import YAML

from tffas.core.sheets import load_table

CHECKOUT = Path(__file__).parents[1]
FOLDERS = ["nbs", "scripts", "tffas"]
FILES = [
    *("params.yaml", "dvc.yaml", "data/README.md", "settings.ini", "pyproject.toml", "Makefile"),
    *("constraints.txt", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore"),
]
# DVC rewrites these in the checkout, so a copy starts from what they hold before any run.
UNRUN = {
    "dvc.lock": "schema: '2.0'\nstages: {}\n",
    "data.dvc": "outs:\n- path: data\n  hash: md5\n  cache: false\n",
}
TINY_RESNET = {"backbone": "test_resnet", "pretrained": False, "image_size": 64}


def read_yaml(path):
    return YAML(typ="safe").load(path)


def tiny(entry, backbone):
    """The values that make a method's entry small. They change its size, and none of its logic."""
    kind = entry["class"].rpartition(".")[2]
    if kind in ("Ensemble", "Ssdg"):
        return TINY_RESNET
    if kind == "Colour":
        return {}
    values = {"backbone": backbone} | ({"blocks": 3} if entry["recipe"] == "compact" else {})
    if entry["recipe"] == "compact":
        values["trained_blocks"] = 1
    return values | ({} if kind == "Clip" else {"simclr_width": 32})


class Project:
    """A git repository with the checkout's files, run by the environment of the tests."""

    def __init__(self, root):
        self.root = Path(root)
        self.environment = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(self.root),  # as if this copy were the installed one
            "DVC_SITE_CACHE_DIR": str(self.root / ".dvc/tmp/site"),
        }

    @classmethod
    def copy(cls, root):
        project, litter = cls(root), shutil.ignore_patterns("__pycache__", ".ipynb_checkpoints")
        for name in FOLDERS:
            shutil.copytree(CHECKOUT / name, project.root / name, ignore=litter)
        for name in FILES:
            (project.root / name).parent.mkdir(exist_ok=True)
            shutil.copy(CHECKOUT / name, project.root / name)
        for name, text in UNRUN.items():
            (project.root / name).write_text(text)
        project.set({"profile": "demo"})
        project.run("git", "init")
        for key, value in [("user.name", "Test"), ("user.email", "test@example.org")]:
            project.run("git", "config", key, value)
        project.run("git", "config", "commit.gpgsign", "false")
        (project.root / ".venv").symlink_to(sys.prefix)
        (project.root / ".git/info").mkdir(exist_ok=True)
        (project.root / ".git/info/exclude").write_text(".venv\n")
        project.commit()
        return project

    # ---- Commands

    def start(self, *command, **options):
        return subprocess.Popen(command, cwd=self.root, env=self.environment, **options)

    def run(self, *command, fails=False):
        """All that a command printed, after checking its exit status."""
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        printed = process.communicate()[0]
        assert bool(process.returncode) == fails, printed[-4000:]
        return printed

    def make(self, target, fails=False):
        """Run a target of the Makefile without installing anything."""
        return self.run("make", "--old-file=.venv/.installed", target, fails=fails)

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "commit", "--allow-empty", "--no-verify", "--message=Save")

    def edit_notebook(self, name, old, new):
        path = self.root / "nbs" / name
        notebook = nbformat.read(path, 4)
        cell = next(each for each in notebook.cells if old in each.source)
        cell.source = cell.source.replace(old, new, 1)
        nbformat.write(notebook, path)

    # ---- Settings

    @property
    def params(self):
        return read_yaml(self.root / "params.yaml")

    def set(self, values):
        """Change `params.yaml`; the keys are dotted paths."""
        yaml = YAML()
        yaml.representer.ignore_aliases = lambda value: True
        params = yaml.load(self.root / "params.yaml")
        for path, value in values.items():
            *parents, key = path.split(".")
            reduce(lambda section, name: section[name], parents, params)[key] = value
        yaml.dump(params, self.root / "params.yaml")

    def shrink(self, profile, backbone, steps=2):
        """Choose a profile, with tiny models, few steps and one seed."""
        values = {"profile": profile, f"{profile}.train.seeds": [0]}
        for name, entry in self.params[profile]["train"]["methods"].items():
            if "class" in entry:
                short = {} if entry["recipe"] == "zero_shot" else {"steps": steps, "score_every": 1}
                values[f"{profile}.train.methods.{name}"] = entry | tiny(entry, backbone) | short
            elif "trained_blocks" in entry:
                values[f"{profile}.train.methods.{name}.trained_blocks"] = 1
        self.set(values)

    # ---- Outputs

    @property
    def outputs(self):
        return self.root / "outputs" / self.params["profile"]

    def table(self, name):
        return load_table(self.outputs / name)

    def results(self):
        return pd.read_csv(self.outputs / "report/results.csv")

    def finished_runs(self):
        """The name of each finished run's folder, and when it was finished."""
        marks = self.outputs.glob("runs/*/run.json")
        return {mark.parent.name: mark.stat().st_mtime_ns for mark in marks}


def stages_run(printed):
    """The stages that DVC says it ran."""
    return set(re.findall(r"^Running stage '(\w+)'", printed, re.MULTILINE))
