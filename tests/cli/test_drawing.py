"""What `inspect --png` and `--gif` draw."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageSequence
from tensordict import NonTensorStack, TensorDict
from torchrl.data import TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage
from rbstorage.cli.drawing import frames, pictures, text
from tests import oracle
from tests.cli.conftest import filled, flip


def store_of(directory, *batches, max_size=None, **options):
    storage = SafeMemmapStorage(max_size or batches[0].numel(), scratch_dir=directory, **options)
    with storage:
        rb = TensorDictReplayBuffer(storage=storage)
        for batch in batches:
            rb.extend(batch)
    return directory


def flat(levels, *shape, dtype=torch.uint8):
    """A frame of one level for each of `levels`."""
    levels = torch.as_tensor(levels)
    return levels.view(*levels.shape, *[1] * len(shape)).expand(*levels.shape, *shape).to(dtype)


def frames_of(path):
    with Image.open(path) as gif:
        return [np.array(each.convert("RGB")) for each in ImageSequence.Iterator(gif)]


def last_tile(path):
    """The colour at the bottom right of the last tile, in each frame of an animation."""
    return [tuple(frame[-9, -9].tolist()) for frame in frames_of(path)]


def greys(levels):
    return [(level,) * 3 for level in levels]


def area_of(colour, picture):
    return int((picture == colour).all(axis=-1).sum())


@pytest.fixture
def written(monkeypatch):
    """The lines of text that are drawn."""
    lines, draw = [], ImageDraw.ImageDraw.text

    def record(pen, place, line, *others):
        lines.append(line)
        draw(pen, place, line, *others)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return lines


@pytest.fixture
def robot(tmp_path):
    def cameras(blue):
        return {
            "front": torch.tensor([200, 10, blue]).byte().expand(3, 960, 1280, 3),
            "wrist.rgb": flat([[10, 200, blue]] * 3, 48, 64),
        }

    data = {
        "cameras": cameras(0),
        "action": torch.arange(6).view(3, 2) / 2,
        "task": NonTensorStack("pick\nup", None, "word " * 400),
        "next": {
            "cameras": cameras(99),
            "reward": torch.tensor([[0.0], [-1.5], [0.25]]).bfloat16(),
            "done": torch.tensor([[False], [True], [False]]),
        },
    }
    return store_of(tmp_path / "robot", TensorDict(data, [3]).clone())


def test_large_cameras_are_shrunk_and_captioned(cli, tmp_path, robot, written):
    assert cli("inspect", robot, "--png", tmp_path / "a.png", "--key", "action").status == 0
    (sheet,) = frames_of(tmp_path / "a.png")
    assert sheet.shape[1] <= 1600
    for blue in (0, 99):
        assert area_of((200, 10, blue), sheet) == 3 * 480 * 360
        assert area_of((10, 200, blue), sheet) == 3 * 64 * 48
    assert written[:3] == ["row 0    reward 0", "task: pick up", "action: [0, 0.5]"]
    assert {"row 1    reward -1.5    done", "task: null", "next.cameras.front"} <= {*written}
    long = [line for line in written if "word" in line]
    assert len(long) <= 3 and long[-1].endswith("...")


def test_keys_as_people_type_them(cli, tmp_path, robot):
    def colours(*keys):
        options = [part for key in keys for part in ("--key", key)]
        assert cli("inspect", robot, "--rows", "0", "--png", png, *options).status == 0
        (sheet,) = frames_of(png)
        known = [(200, 10, 0), (10, 200, 0), (200, 10, 99), (10, 200, 99)]
        return [place for place, colour in enumerate(known) if area_of(colour, sheet)]

    png = tmp_path / "a.png"
    for key in (
        "next.cameras.wrist.rgb",
        "next/cameras/wrist.rgb",
        '("next", "cameras", "wrist.rgb")',
        "(next,cameras,wrist.rgb)",
    ):
        assert colours(key) == [3]
    assert colours("cameras") == [0, 1]
    assert colours("cameras.front", "next/cameras/wrist.rgb", "cameras.front") == [0, 3]
    cli("inspect", robot, "--png", png, "--key", "front").assert_refused("next.cameras.front")
    cli("inspect", robot, "--key", "action").assert_refused("--gif")
    cli("inspect", robot, "--png", png, "--gif", png).assert_refused("its own file")


@pytest.mark.parametrize("frames", ["auto", None])
@pytest.mark.parametrize(
    ("shape", "depth", "form"),
    [
        ((), 4, lambda stacks: stacks),
        ((), 3, lambda stacks: stacks),
        ((), 3, lambda stacks: stacks.permute(0, 2, 3, 1) / 255),
        ((3,), 2, lambda stacks: stacks),
        ((3,), 2, lambda stacks: stacks.flatten(1, 2).permute(0, 2, 3, 1)),
    ],
)
def test_an_animation_shows_the_newest_frame_of_a_stack(cli, tmp_path, shape, depth, form, frames):
    video = torch.randint(0, 4, (8, *shape, 24, 24), dtype=torch.uint8) * 60
    stacks = video.unfold(0, depth, 1).movedim(-1, 1)
    data = TensorDict({"pixels": form(stacks).contiguous()}, [len(stacks)])
    store = store_of(tmp_path / "run", data, frames=frames)
    assert cli("inspect", store, "--rows", "1-3", "--gif", tmp_path / "a.gif").status == 0
    seen = np.stack(frames_of(tmp_path / "a.gif"))[:, -344:-8:14, 8:344:14]
    assert seen.shape == (3, 24, 24, 3)
    assert (seen == stacks[1:4, -1].reshape(3, -1, 24, 24).permute(0, 2, 3, 1).numpy()).all()


def test_cameras_in_one_key_are_not_taken_for_a_stack(cli, tmp_path):
    data = TensorDict({"views": flat([[[1, 2, n], [3, 4, n]] for n in range(3)], 16, 16)}, [3])
    cli("inspect", store_of(tmp_path / "run", data.clone()), "--gif", tmp_path / "a.gif")
    for n, frame in enumerate(frames_of(tmp_path / "a.gif")):
        assert area_of((1, 2, n), frame) == area_of((3, 4, n), frame) == 336**2


def test_what_stands_still_does_not_shimmer(cli, tmp_path):
    video = torch.randint(0, 256, (3, 3, 200, 200), dtype=torch.uint8)
    video[:, :, 100:] = video[0, :, 100:]
    store = store_of(tmp_path / "run", TensorDict({"pixels": video}, [3]))
    cli("inspect", store, "--gif", tmp_path / "a.gif")
    seen = np.stack(frames_of(tmp_path / "a.gif"))[:, -208:-8, 8:208]
    assert (seen[:, 100:] == seen[0, 100:]).all()
    assert np.abs(seen.astype(int) - video.permute(0, 2, 3, 1).numpy()).mean() < 16


def test_an_animation_follows_one_environment_around_the_ring(cli, tmp_path):
    levels = torch.arange(7) + torch.tensor([[0], [100]])
    data = TensorDict({"pixels": flat(levels, 16, 16)}, [2, 7]).clone()
    store = store_of(tmp_path / "run", data[:, :4], data[:, 4:], max_size=10, ndim=2)
    gif = tmp_path / "a.gif"
    run = cli("inspect", store, "--gif", gif)
    assert "5 steps of environment 0, from row 4 to row 2" in run.out
    assert last_tile(gif) == greys([2, 3, 4, 5, 6])
    assert cli("inspect", store, "--gif", gif, "--rows", "1-3,6-9", "--json").json["stores"]
    assert last_tile(gif) == greys([103, 104, 105, 106])


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32, torch.bfloat16])
def test_depth_has_one_scale_for_all_rows(cli, tmp_path, dtype):
    data = TensorDict({"depth": flat([512, 768, 1792], 16, 16, dtype=dtype)}, [3]).clone()
    cli("inspect", store_of(tmp_path / "run", data), "--gif", tmp_path / "a.gif")
    assert last_tile(tmp_path / "a.gif") == greys([0, 51, 255])


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 1), (1, 16, 16)])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.int32, torch.float16, torch.float32])
def test_holes_in_depth_stand_out_and_leave_the_scale_alone(cli, tmp_path, dtype, shape):
    data = TensorDict({"depth": flat([100, 0, 120, 200], *shape, dtype=dtype)}, [4]).clone()
    cli("inspect", store_of(tmp_path / "run", data), "--gif", tmp_path / "a.gif")
    assert last_tile(tmp_path / "a.gif") == [(0, 0, 0), (255, 0, 255), *greys([51, 255])]


@pytest.mark.parametrize(
    ("values", "options", "scale"),
    [
        (np.array([0.98, 0.99]), {"is_depth": True}, frames.Scale((0.98, 0.99))),
        (np.array([0, *range(900, 999)]), {}, frames.Scale((900, 998), has_holes=True)),
        (np.arange(6.0), {}, frames.Scale((0, 5))),
        (np.array([0.25, 0.5]), {}, frames.Scale((0, 1))),
        (np.array([7.5, 99.5]), {"is_colour": True}, frames.Scale((0, 255))),
        (np.zeros(3), {"is_depth": True}, frames.Scale((0, 1))),
        (np.full(3, np.nan), {"is_depth": True}, frames.Scale((0, 1))),
    ],
)
def test_the_scale_suits_the_values(values, options, scale):
    assert frames.fit_scale([values], 1, **{"is_colour": False, **options}) == scale


@pytest.mark.parametrize("shape", [(16, 16), (3, 16, 16)])
def test_floats_up_to_255_are_drawn_as_their_bytes_would_be(cli, tmp_path, shape):
    data = TensorDict({"pixels": flat([40, 0, 90, 200], *shape, dtype=torch.float32)}, [4]).clone()
    cli("inspect", store_of(tmp_path / "run", data), "--gif", tmp_path / "a.gif")
    assert last_tile(tmp_path / "a.gif") == greys([40, 0, 90, 200])


def test_values_that_are_not_finite(cli, tmp_path):
    levels = [2, 7, torch.nan, torch.inf, -torch.inf, 3]
    data = TensorDict({"depth": flat(levels, 16, 16, dtype=torch.float32)}, [6]).clone()
    cli("inspect", store_of(tmp_path / "run", data), "--gif", tmp_path / "a.gif")
    assert last_tile(tmp_path / "a.gif") == [*greys([0, 255]), (255, 0, 255), *greys([255, 0, 51])]


@pytest.mark.parametrize("far", [[65535], np.linspace(80, 90, 100), [-1.7e308, 1.7e308]])
def test_far_values_leave_the_scene_its_greys(far):
    scene = np.linspace(1, 2, 100)
    scale = frames.fit_scale([scene, np.array(far)], 2, is_colour=False)
    pixels = scale.apply(scene.reshape(1, -1, 1)).ravel().astype(int)
    assert (np.diff(pixels) >= 0).all() and np.ptp(pixels) > 120
    assert scale.note.endswith("by rank")


def test_text_that_the_font_lacks_is_escaped_and_fits():
    assert text.wrap("a\x00\ud800\U000f0000", 500, 1) == (r"a\x00\ud800\U000f0000",)
    lines = text.wrap("歩くé" * 200, 200, 3)
    assert len(lines) == 3 and all(100 < text.font().getlength(line) <= 200 for line in lines)


def test_a_long_range_is_refused(cli, tmp_path):
    data = TensorDict({"pixels": torch.zeros(10_001, 16, 16, dtype=torch.uint8)}, [10_001])
    store = store_of(tmp_path / "run", data)
    run = cli("inspect", store, "--rows", "0-10000", "--gif", tmp_path / "a.gif")
    run.assert_refused("10,000 steps")


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_the_files_as_they_were(cli, tmp_path, monkeypatch, error):
    def fail(*cards):
        raise error

    filled(tmp_path / "run", 5)
    (tmp_path / "a.gif").write_bytes(b"earlier")
    monkeypatch.setattr(pictures, "_changes", fail)
    run = cli("inspect", tmp_path / "run", "--png", tmp_path / "a.png", "--gif", tmp_path / "a.gif")
    assert run.status in (2, 130)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.gif", "run"]
    assert (tmp_path / "a.gif").read_bytes() == b"earlier"


@pytest.mark.parametrize("option", ["--png", "--gif"])
def test_a_live_run_is_drawn_as_it_was_however_far_it_goes_on(cli, tmp_path, monkeypatch, option):
    rb, make_cards = filled(tmp_path / "run", 10, 12), pictures.Cards

    def make_while_the_run_goes_on(*arguments, **options):
        for start in range(10, 400, 10):
            rb.extend(oracle.steps(start, start + 10))
        return make_cards(*arguments, **options)

    options = ("inspect", tmp_path / "run", "--rows", "0-2", option)
    assert cli(*options, tmp_path / "still").status == 0
    monkeypatch.setattr(pictures, "Cards", make_while_the_run_goes_on)
    assert cli(*options, tmp_path / "moving").status == 0
    assert rb.write_count == 400
    assert (tmp_path / "moving").read_bytes() == (tmp_path / "still").read_bytes()


def test_a_damaged_row_of_a_live_run_is_not_drawn(cli, tmp_path):
    filled(tmp_path / "run", 10, 12)
    flip(next(tmp_path.glob("run/rbstore/*_step.column")), 8 * 3)
    options = ("inspect", tmp_path / "run", "--png", tmp_path / "a.png", "--rows")
    cli(*options, "3").assert_refused("Row 3 is damaged")
    assert cli(*options, "2").status == 0


def test_drawing_needs_no_torch(tmp_path):
    filled(tmp_path / "run", 3)
    code = (
        "import sys; from rbstorage.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    arguments = ["inspect", "run", "--png", "a.png", "--gif", "a.gif"]
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, check=True)
    assert len(frames_of(tmp_path / "a.gif")) == 3
