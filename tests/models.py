"""Small models of every method, trained by the real loop, for the tests of serving."""

import shutil
import subprocess
import sys
from functools import cache

import pandas as pd
import pytest
from footage import photo
from PIL import Image

from tffas.data.crops import CropStore, crop
from tffas.data.faces import find_faces
from tffas.methods.clip import Clip
from tffas.methods.colour import Colour
from tffas.methods.ensemble import Ensemble
from tffas.methods.flip import Flip
from tffas.methods.tffas import TfFas
from tffas.serving.example import example_model
from tffas.text.prompts import load_prompts
from tffas.training.folders import train_together
from tffas.training.run import Run
from tffas.training.splits import Split, split_sources
from tffas.training.toy import toy_faces


def save(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def spoof(pixels):
    """What the example model takes for an attack: the same picture, bluish."""
    return pixels[..., ::-1].copy()


@pytest.fixture
def folder(tmp_path):
    """The example model, whose threshold is 0.6."""
    return example_model(tmp_path / "model")


def _recipes(backbone):
    tiny = {"backbone": backbone, "blocks": 2, "cached_views": 1}
    resnet = {"backbone": "test_resnet", "pretrained": False, "image_size": 64, "depth_weight": 0}
    return {
        "tffas": (TfFas, tiny),
        "flip": (Flip, tiny | {"trained_blocks": 1}),
        "clip": (Clip, tiny | {"projection": "clip", "trained_blocks": None, "cached_views": 0}),
        "ensemble": (Ensemble, resnet),
        "colour": (Colour, {}),
    }


@cache
def _run(name, backbone, root):
    kind, changes = _recipes(backbone)[name]
    short = {"steps": 6, "batch": 2, "score_every": 6, "learning_rate": 1e-3}
    recipe = kind.recipes["compact"].changed(**short | changes).resolved()
    store, pixels = root / "serving-store", photo()
    crop_id = CropStore(store).add(crop(pixels, find_faces(pixels)[0], recipe.crop))
    target = pd.DataFrame({"face": ["F"], recipe.crop: [crop_id]})
    split = Split(*split_sources(toy_faces(store, "ab", people=2), 0.25, seed=0), target)
    run = Run(kind, recipe, split, seed=0, prompts=load_prompts())
    train_together({root / f"serving-{name}": run}, store, True)
    return root / f"serving-{name}"


@pytest.fixture
def trained(tiny_backbone, tmp_path_factory, tmp_path):
    """A method's name to a copy of its run, whose only target face is the photo F."""

    def copy(name):
        run = _run(name, tiny_backbone, tmp_path_factory.getbasetemp())
        return shutil.copytree(run, tmp_path / name)

    return copy


PROGRAM = [sys.executable, "-c", "from tffas.commands.cli import main; main()"]


def heavy_imports(*words, **options):
    """Run `tffas` in a new process; gives its output and the heavy libraries that it loaded."""
    command = [PROGRAM[0], "-X", "importtime", *PROGRAM[1:], *map(str, words)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, **options)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    return done.stdout, loaded & {"torch", "pandas", "sklearn", "scipy", "open_clip"}
