"""Images and videos, as people and cameras save them."""

import struct
import zlib
from contextlib import closing

import av
import cv2
import numpy as np
import pytest
from footage import photo, write_clip, write_mjpeg
from PIL import Image

from tffas.core.errors import UserError
from tffas.data.faces import find_faces
from tffas.data.frames import spread, video_faces
from tffas.data.media import read_image
from tffas.data.video import Video

F = photo()


def assert_as_f(pixels):
    assert pixels.shape == F.shape and pixels.dtype == np.uint8
    assert np.abs(pixels - F.astype(int)).mean() < 3
    [face] = find_faces(pixels)
    np.testing.assert_allclose(face.box, find_faces(F)[0].box, atol=4)


def faces_in(path):
    with closing(Video(path)) as video:
        return list(video_faces(video, spread(video.length)))


STORED_FOR_ORIENTATION = {
    1: F,
    2: F[:, ::-1],
    3: F[::-1, ::-1],
    4: F[::-1],
    5: F.swapaxes(0, 1),
    6: np.rot90(F),
    7: F[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(F, -1),
}


@pytest.mark.parametrize("name", ["f.jpg", "f.heic", "f.tiff"])
@pytest.mark.parametrize("orientation", STORED_FOR_ORIENTATION)
def test_case_1_exif_orientation(tmp_path, orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED_FOR_ORIENTATION[orientation])
    stored.save(tmp_path / name, exif=exif.tobytes(), enc_params={"preset": "ultrafast"})
    assert_as_f(read_image(tmp_path / name))
    with Image.open(tmp_path / name) as image:
        assert_as_f(read_image(image))


@pytest.mark.parametrize("name", ["f.png", "f.pgm", "f.tiff"])
@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(257)])
def test_cases_2_and_4_grey_of_8_and_16_bits(tmp_path, name, factor):
    Image.fromarray(F[..., 0] * factor).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), F[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("name", "mode"),
    [("f.png", "RGBA"), ("f.jpg", "CMYK"), ("f.webp", "RGB"), ("f.heic", "RGB"), ("f.bmp", "RGB")],
)
def test_cases_3_and_5_modes_and_formats(tmp_path, name, mode):
    Image.fromarray(F).convert(mode).save(tmp_path / name, quality=90)
    assert_as_f(read_image(tmp_path / name))


def test_case_6_any_name(tmp_path):
    path = tmp_path / "José 测试" / "лицо.JPG"
    path.parent.mkdir()
    Image.fromarray(F).save(path, "PNG")
    assert_as_f(read_image(str(path)))
    assert len(faces_in(write_clip(path.with_name("клип: 1.mp4"), [F]))) == 1


def test_case_7_extreme_sizes(tmp_path):
    assert find_faces(read_image(Image.new("RGB", (1, 1)))) == []
    [face] = find_faces(cv2.resize(F, (8000, 6000)))
    np.testing.assert_allclose(np.array(face.box) * 480 / 8000, find_faces(F)[0].box, atol=4)

    Image.new("L", (1, 1)).save(tmp_path / "huge.png")
    data = bytearray((tmp_path / "huge.png").read_bytes())
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(UserError, match=r"10000000000 pixels.* limit of 200000000"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize("name", ["f.jpg", "f.png", "f.webp", "f.heic", "f.avif", "f.bmp"])
def test_case_8_half_a_file(tmp_path, name):
    path = tmp_path / name
    Image.fromarray(F).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=r"cut short|not a whole one"):
        read_image(path)


@pytest.mark.parametrize(
    ("turns", "tag"), [(0, 0), (1, 90), (2, 180), (3, 270), (2, 0), (0, 180)], ids=str
)
def test_a_clip_is_turned_exactly_once(tmp_path, turns, tag):
    frames = faces_in(write_clip(tmp_path / "f.mp4", [np.rot90(F, -turns)] * 2, rotation=tag))
    assert len(frames) == 2
    for frame in frames:
        assert_as_f(frame.pixels)


@pytest.mark.parametrize("claimed", [40, 0, -1])
def test_false_header_count(tmp_path, claimed):
    path = write_mjpeg(tmp_path / "f.avi", [F] * 20)
    data = bytearray(path.read_bytes())
    struct.pack_into("<i", data, data.index(b"avih") + 24, claimed)
    struct.pack_into("<i", data, data.index(b"strh") + 40, claimed)
    path.write_bytes(data)
    with av.open(path) as container:
        assert container.streams.video[0].frames != 20
    assert [frame.number for frame in faces_in(path)] == [1, 3, 6, 8, 11, 13, 16, 18]


def test_a_clip_cut_short_ends_at_its_last_whole_frame(tmp_path):
    path = write_mjpeg(tmp_path / "f.avi", [F] * 10)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * 0.55)])
    frames = faces_in(path)
    assert 4 <= len(frames) <= 5
    assert_as_f(frames[-1].pixels)


@pytest.mark.parametrize("length", [1, 3])
def test_short_clips(tmp_path, length):
    frames = faces_in(write_clip(tmp_path / "f.mp4", [F] * length))
    assert [frame.number for frame in frames] == list(range(length))


def test_no_frame_decodes(tmp_path):
    path = write_clip(tmp_path / "f.mp4", [F] * 5)
    data = path.read_bytes()
    start, end = data.index(b"mdat") + 4, data.rindex(b"moov") - 4
    path.write_bytes(data[:start] + bytes(end - start) + data[end:])
    with pytest.raises(UserError, match="no frame of the video decodes"):
        faces_in(path)


def test_a_clip_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tffas.data.video.MAX_FRAMES", 4)
    assert Video(write_clip(tmp_path / "four.mp4", [F] * 4)).length == 4
    with pytest.raises(UserError, match="longer than 4 frames"):
        Video(write_clip(tmp_path / "five.mp4", [F] * 5))


OPEN_GOP = {"x264-params": "open-gop=1:keyint=9:bframes=3:b-adapt=0:scenecut=0"}
HEVC = {"x265-params": "keyint=9:bframes=3:b-adapt=0:scenecut=0:log-level=none"}


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": "9", "bf": "3"}),
        ("a.mp4", "libx264", OPEN_GOP),
        ("a.avi", "libx264", {"g": "9", "bf": "3"}),
        ("a.avi", "libx264", OPEN_GOP),
        ("a.mkv", "libx264", OPEN_GOP),
        ("a.ts", "libx264", OPEN_GOP),
        ("a.mov", "libx265", HEVC),
        ("a.avi", "mpeg4", {"g": "9", "bf": "2"}),
        ("a.avi", "mpeg4", {"g": "9"}),
        ("a.mpg", "mpeg2video", {"g": "9", "bf": "2"}),
        ("a.webm", "libvpx-vp9", {"g": "9"}),
        ("a.mov", "prores", {"pixel_format": "yuv422p10le"}),
        ("a.avi", "mjpeg", {"pixel_format": "yuvj420p"}),
    ],
)
def test_frames_in_any_order_equal_a_plain_decode(tmp_path, name, codec, options):
    rng = np.random.default_rng(0)
    texture = cv2.resize(rng.integers(0, 256, (8, 20, 3), np.uint8), (160, 64))
    path = write_clip(
        tmp_path / name, [texture[:, i : i + 64] for i in range(40)], codec, **options
    )
    with av.open(path) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    with closing(Video(path)) as video:
        assert video.length == len(expected) == 40
        for number in [*range(40), *range(6, 40, 13), *rng.permutation(40)]:
            np.testing.assert_array_equal(video.frame(number), expected[number], f"frame {number}")


def test_only_the_chosen_frames_need_to_decode(tmp_path):
    path = write_mjpeg(tmp_path / "f.avi", [F] * 6)
    with av.open(path) as container:
        packet = list(container.demux())[2]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(data)
    assert [frame.number for frame in faces_in(path)] == [0, 1, 3, 4, 5]
