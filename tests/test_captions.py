import csv

import open_clip
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tffas.data.portraits import orl_folder
from tffas.text import describe as describing
from tffas.text.captions import (
    INSTRUCTION,
    content_prompt,
    load_captions,
    tells_category,
)
from tffas.text.describe import captioner, describe
from tffas.text.prompts import load_prompts

CLIP = open_clip.SimpleTokenizer()
quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)
FACES = {f"{n:03}": orl_folder() / f"s{n}/1.pgm" for n in range(1, 6)}


WORDS = ["the", "wall", "lit", "man", "smiles", "35", "heterochromia", "screen", "face.", "room."]


@quick
@given(st.lists(st.sampled_from(WORDS), min_size=20, max_size=300).map(" ".join))
def test_content_prompts_fit_and_name_no_category(caption):
    halves = [content_prompt(caption, elements) for elements in ["environment", "face"]]
    assert all(len(CLIP.encode(half)) <= 37 for half in halves)
    assert content_prompt(caption) == " ".join(halves).strip()
    assert "screen" not in content_prompt(caption)


def test_a_long_caption_keeps_both_subjects():
    caption = (
        "In the image, the environment is an office with a white wall in the background. "
        "The lighting in the photo is bright, and it casts soft shadows on the wall behind him. "
        "There is a desk with a stack of folders next to a large window with blinds.\n\n"
        "**Face:** The person in the picture is a man in his thirties. "
        "He is holding a photo in front of his face. He displays a calm expression."
    )
    assert content_prompt(caption, "environment").endswith("on the wall behind him.")
    assert content_prompt(caption, "face") == (
        "Face: The person in the picture is a man in his thirties. He displays a calm expression."
    )


@pytest.mark.parametrize("name", ["print", "replay", "mask"])
def test_the_filter_catches_most_ways_to_name_an_attack(name):
    assert sum(map(tells_category, load_prompts()[name])) >= 56  # of 64


@pytest.fixture
def asked(monkeypatch):
    """The images that a stand-in for the model was asked about."""
    asked = []

    def caption(paths):
        asked.extend(paths)
        return [f"Café, person {path.parent.name}." for path in paths]

    monkeypatch.setattr(describing, "captioner", lambda *_: caption)
    return asked


def test_a_kill_at_any_byte_loses_only_what_follows(tmp_path, asked, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # before each of hundreds of calls, it is slow
    file = tmp_path / "captions.csv"
    expected = describe(FACES, "m", file, batch=2)
    whole = file.read_bytes()
    for size in range(whole.index(b"\n") + 1, len(whole) + 1):
        file.write_bytes(whole[:size])
        asked.clear()
        assert describe(FACES, "m", file, batch=2) == expected
        assert len(asked) == 5 - whole[:size].count(b'."')
        assert load_captions(file) == expected


def test_each_batch_is_kept_before_the_next(tmp_path, asked):
    file = tmp_path / "captions.csv"
    with pytest.raises(AttributeError):
        describe(FACES | {"005": None}, "m", file, batch=2)
    assert list(load_captions(file)) == ["001", "002", "003", "004"]


def test_a_batch_shrinks_when_memory_runs_out_midway(tmp_path, monkeypatch):
    sizes = []

    def caption(paths):
        if len(paths) > (2 if sizes else 4):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        sizes.append(len(paths))
        return [f"Photo {path.name}." for path in paths]

    monkeypatch.setattr(describing, "captioner", lambda *_: caption)
    faces, file = {f"{n:03}": tmp_path / str(n) for n in range(9)}, tmp_path / "captions.csv"
    expected = {face: f"Photo {path.name}." for face, path in faces.items()}
    assert describe(faces, "m", file, batch=8) == load_captions(file) == expected
    assert sizes == [4, 2, 2, 1]


def test_a_file_from_a_spreadsheet_is_extended_for_each_model(tmp_path, asked):
    file = tmp_path / "captions.csv"
    file.write_bytes("Caption;Face;Model\r\nOld.;001;other\r\nKept, né.;002;m".encode("utf-16"))
    captions = describe(FACES, "m", file)
    assert captions["002"] == "Kept, né." and len(asked) == 4
    assert describe({"001": None}, "other", file) == {"001": "Old."}
    assert describe(FACES, "m", file) == captions and len(asked) == 4


def write_tiny_llava(folder):
    """LLaVA-1.5's architecture and prompt format, with random weights."""
    words = ["<unk>", "<s>", "</s>", "<pad>", "<image>", "USER:", "ASSISTANT:"]
    words += dict.fromkeys(INSTRUCTION.split())
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28),
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, extra_special_tokens={"image_token": "<image>"}, **special
        ),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="USER: <image>\n{{ messages[0].content[1].text }}"
        "{% if add_generation_prompt %} ASSISTANT:{% endif %}",
    ).save_pretrained(folder)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    small |= {"num_hidden_layers": 2, "initializer_range": 0.5}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=28, patch_size=14, **small),
        text_config=transformers.LlamaConfig(vocab_size=len(words), pad_token_id=3, **small),
        image_token_index=4,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def test_llava_captions_a_batch_as_it_does_single_images(tmp_path):
    model = write_tiny_llava(tmp_path / "llava")
    captions = describe(FACES, model, tmp_path / "captions.csv", batch=3, max_new_tokens=6)
    alone = captioner(model, 6)
    assert list(captions.values()) == [alone([path])[0] for path in FACES.values()]
    assert len(set(captions.values())) > 1, "the image reaches the reply"
    assert all(len(caption.split()) <= 6 for caption in captions.values()), "the prompt does not"


def test_smolvlm_describes_two_portraits(tmp_path):
    model, file = "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "captions.csv"
    faces = {"man": orl_folder() / "s7/1.pgm", "woman": orl_folder() / "s10/1.pgm"}
    captions = describe(faces, model, file, max_new_tokens=24)
    assert captions["man"] != captions["woman"]
    assert all(content_prompt(caption) for caption in captions.values())
    with file.open(encoding="utf-8", newline="") as lines:
        assert list(csv.reader(lines))[1:] == [[face, model, captions[face]] for face in faces]
