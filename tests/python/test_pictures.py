"""Pictures, with a stand-in for transformers' processor. tests/extras/ has the real one."""

import base64
import json
import sys
import zlib

import numpy as np
import openai
import pytest
from agent_support import client_of
from picture_support import CONFIG, EDGE, PLACE, part, saved, write_export
from PIL import Image, ImageCms
from released_support import call

import nibble
from nibble.llm import vision_models
from nibble.llm.engine import Engine
from nibble.llm.pictures import bytes_of_url, read_picture
from nibble.llm.template import PICTURE
from nibble.llm.text import Vocabulary
from nibble.llm.vision import Picture, PictureOptions, Vision

COLOURS = np.uint8([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[255, 255, 255], [0, 0, 0], [64, 128, 192]]])
CLEAN = Image.fromarray(COLOURS.repeat(16, 0).repeat(16, 1))


def colours_of(data):
    picture = read_picture(data)
    assert (picture.mode, picture.size) == ("RGB", CLEAN.size)
    return np.asarray(picture, int)[8::16, 8::16]


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *(("PNG", mode) for mode in ("RGB", "RGBA", "P")),
        *((format, "CMYK") for format in ("JPEG", "TIFF")),
        *((format, "RGB") for format in ("JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")),
    ],
)
def test_each_format_and_mode_gives_the_same_colours(format, mode):
    data = saved(CLEAN.quantize(8) if mode == "P" else CLEAN.convert(mode), format, quality=100)
    assert np.abs(colours_of(data) - COLOURS).max() <= (3 if format in ("JPEG", "WEBP", "AVIF") else 0)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(format):
    turn = Image.Transpose
    for orientation, stored in (
        (2, turn.FLIP_LEFT_RIGHT),
        (3, turn.ROTATE_180),
        (6, turn.ROTATE_90),
        (8, turn.ROTATE_270),
    ):
        (exif := Image.Exif())[0x112] = orientation
        assert np.abs(colours_of(saved(CLEAN.transpose(stored), format, exif=exif, quality=100)) - COLOURS).max() <= 3


def test_what_is_transparent_is_white():
    hidden = np.dstack([COLOURS, np.full((2, 3), 255, np.uint8)])
    hidden[1, 0] = 9, 9, 9, 0
    picture = Image.fromarray(hidden.repeat(16, 0).repeat(16, 1))
    palette = picture.convert("RGB").quantize(8)
    keyed = [saved(palette, format, transparency=palette.getpixel((0, 16))) for format in ("PNG", "GIF")]
    for data in saved(picture), saved(picture.convert("RGB"), transparency=(9, 9, 9)), *keyed:
        assert (colours_of(data) == COLOURS).all()
    assert read_picture(saved(Image.new("LA", (1, 1), (0, 51)))).getpixel((0, 0)) == (204, 204, 204)


def test_sixteen_bits_are_scaled():
    grey = np.asarray(CLEAN)[..., 2]
    for format, order in ("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"):
        data = saved(Image.fromarray((grey.astype(int) * 257).astype(order)), format)
        assert (colours_of(data) == COLOURS[..., 2:]).all()
    assert colours_of(saved(Image.fromarray(grey.astype("<u2") * 257), transparency=0))[0, 0, 0] == 255

    def chunk(kind, body):
        return len(body).to_bytes(4, "big") + kind + body + zlib.crc32(kind + body).to_bytes(4, "big")

    # Pillow cannot write colours of 16 bits.
    lines = b"".join(b"\0" + (line.astype(int) * 257).astype(">u2").tobytes() for line in np.asarray(CLEAN))
    header = chunk(b"IHDR", np.array(CLEAN.size, ">u4").tobytes() + bytes([16, 2, 0, 0, 0]))
    data = saved(CLEAN)[:8] + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
    assert (colours_of(data) == COLOURS).all()


def test_a_file_that_cannot_be_shown_says_why():
    wrong_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for data, cause in [
        (b"", "none of the formats PNG, JPEG"),
        (b"<svg/>", "none of the formats"),
        (saved(CLEAN, "EPS"), "none of the formats"),
        (saved(CLEAN, "BMP")[:-99], "cut short"),
        (saved(CLEAN.convert("F"), "TIFF"), "32 bits"),
        (saved(CLEAN.convert("CMYK"), "JPEG", icc_profile=wrong_profile), "colour profile"),
    ]:
        with pytest.raises(nibble.Error, match=cause):
            read_picture(data)
    # The header is enough for this.
    with pytest.raises(nibble.Error, match="48 x 32 pixels, and the limit is 1535"):
        read_picture(saved(CLEAN, "BMP")[:99], 1535)


def test_data_urls():
    data = bytes(range(256))
    text = base64.encodebytes(data).decode()
    for url in f"data:image/png;base64,{text}", f"DATA:;BASE64,{text.replace('+', '%2B')}":
        assert bytes_of_url(url) == data
    assert bytes_of_url("data:,%00a") == b"\0a"
    for url, cause in ("data:;base64,a!==", "base64"), ("data:;base64,\ud800", "base64"), (text, "a data: URL"):
        with pytest.raises(nibble.Error, match=cause):
            bytes_of_url(url)


def stand_in(picture, do_image_splitting=True, **_):
    halves = np.split(np.asarray(picture.resize((16, 8))), 2, 1) if do_image_splitting else []
    tiles = np.float32([*halves, picture.resize((8, 8))]).transpose(0, 3, 1, 2) / 255
    stand_in.calls += 1
    return {"pixel_values": [tiles], "rows": [[len(halves) // 2]], "cols": [[len(halves)]]}


@pytest.fixture
def processor(monkeypatch):
    stand_in.calls = 0
    monkeypatch.setattr(vision_models, "load_processor", lambda _: stand_in)
    return stand_in


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("multimodal"))


def vision_of(export, context=200, **options):
    return Vision(export, Vocabulary(export), context, nibble.Core().compile_model, PictureOptions(**options))


def test_text_needs_no_extra(export, run_llm, monkeypatch, tmp_path):
    for name in "transformers", "PIL":
        monkeypatch.setitem(sys.modules, name, None)
    assert run_llm("generate", export, "Hi", "--max-new-tokens", 2)[:2] == (0, "!!\n")
    (tmp_path / "red.png").touch()
    status, _, err = run_llm("generate", export, "Hi", "--image", tmp_path / "red.png")
    assert status == 1 and "extra [pictures]" in err


def test_pictures_take_their_places_in_a_prompt(export, processor):
    vocabulary, vision = Vocabulary(export), vision_of(export)
    prompt = vocabulary.encode_chat([{"role": "user", "content": f"a{PICTURE}<image>{PICTURE}"}])
    tokens, embeddings = vision.show(prompt, [Picture("", saved("red")), Picture("", saved("blue"), "low")])
    tile = PLACE * 4
    whole = f"{EDGE}<global-img>{tile}{EDGE}"
    assert b"".join(map(vocabulary.tokenizer.piece, tokens)).decode() == (
        f"<|start|>user:a{EDGE}<row_1_col_1>{tile}{EDGE}<row_1_col_2>{tile}\n\n{whole}<image>{whole}"
        "<|end|><|start|>assistant:"
    )
    covered = [index for start, rows, *_ in embeddings for index in range(start, start + len(rows))]
    assert covered == [index for index, token in enumerate(tokens) if token == CONFIG["image_token_id"]]
    assert [vocabulary.decode([int(rows[0].argmax())]) for _, rows, *_ in embeddings] == ["alpha"] * 3 + ["gamma"]


def test_a_picture_is_computed_once_and_not_at_all_without_room(export, processor, monkeypatch):
    vision, place = vision_of(export, context=100), [CONFIG["image_token_id"]]
    for colour, calls in ("red", 1), ("red", 1), ("blue", 2), ("red", 2):
        vision.show(place, [Picture("", saved(colour))])
        assert processor.calls == calls
    monkeypatch.setattr("nibble.llm.vision.KEPT_BYTES", 0)
    for colour in "green", "red":
        vision.show(place, [Picture("", saved(colour))])
    assert processor.calls == 4
    monkeypatch.setattr(vision_models.Idefics3, "_embed", lambda *_: pytest.fail("the vision model ran"))
    with pytest.raises(nibble.Error, match="x takes 56 tokens beside at least 50 others"):
        vision.show([9] * 50 + place, [Picture("x", saved("red"))])
    with pytest.raises(nibble.Error, match="0 places for pictures, and there are 1"):
        vision.show([9], [Picture("x", saved("red"))])


def test_the_command(export, processor, run_llm, tmp_path, scripted):
    for colour, word in ("red", "alpha"), ("blue", "gamma"):
        (path := tmp_path / f"{colour} one.jpg").write_bytes(saved(colour, "JPEG"))
        status, out, err = run_llm("generate", export, "--image", path, "Hi", "--max-new-tokens", 1)
        assert (status, out) == (0, f"{word}\n") and f"Looking at {path}" in err
    llava = write_export(tmp_path / "llava", config={"model_type": "llava"})
    for arguments, cause in [
        ([export, "--image", tmp_path / "none.png"], "none.png: No such file"),
        ([export, "--image", export / "config.json"], "config.json: it is in none of the formats"),
        ([export, "--image", path, "--image", path, "--max-image-bytes", path.stat().st_size], "--max-image-bytes"),
        ([export, "--image", path, "--max-image-pixels", 127], "--max-image-pixels"),
        ([export, "--image", path, "--raw"], "--raw"),
        ([scripted(), "--image", path], "reads text alone"),
        ([llava, "--image", path], "this is llava"),
    ]:
        status, out, err = run_llm("generate", *arguments, "-p", "Hi")
        assert (status, out) == (1, "") and cause in err


def test_the_server(export, processor):
    engine = Engine(nibble.Core().compile_model(export), Vocabulary(export), 200, 4)

    def ask(client, *content, **more):
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": "?"}]}]
        return client.chat.completions.create(model="", messages=messages, max_tokens=1, **more)

    with client_of(engine, vision=vision_of(export, most_bytes=2 << 20, most_pixels=999)) as client:
        for colour, word in ("red", "alpha"), ("lime", "beta"):
            reply = ask(client, part(saved(colour)), n=2)
            assert [choice.message.content for choice in reply.choices] == [word] * 2
        assert reply.usage.prompt_tokens == 19 + 56
        assert ask(client, part(saved("red"), detail="low")).usage.prompt_tokens == 19 + 18
        # It is larger than a request's text may be.
        assert ask(client, part(saved("blue") + bytes(2_000_000))).choices[0].message.content == "gamma"
        for content, status, cause in [
            ([part(f"http://127.0.0.1:{client.port}/health")], 400, "fetches nothing"),
            ([part(saved("red")), part(b"text")], 400, "picture 2: it is in none of the formats"),
            ([part(saved(CLEAN))], 400, "the limit is 999"),
            ([part(saved("red"))] * 4, 400, "picture 4 takes 56 tokens"),
            ([part(bytes(1_100_000))] * 2, 400, "--max-image-bytes"),
            ([part(bytes(4 << 20))], 413, "pictures of up to 2097152 bytes"),
            ([{"type": "text", "text": "a" * (1 << 20)}], 413, "limit of 1048576"),
            ([part(saved("red")), {"type": "text", "text": "a" * (1 << 20)}], 413, "limit of 1048576"),
            ([{"type": "input_audio"}], 400, "input_audio"),
        ]:
            with pytest.raises(openai.APIStatusError, match=cause) as refused:
                ask(client, *content)
            assert refused.value.status_code == status
        messages = [{"role": "user", "content": [part(saved("red"))]}]
        assert "no pictures" in json.dumps(call(client.port, "/tokenize", {"messages": messages})[1])
    with client_of(engine) as client, pytest.raises(openai.BadRequestError, match="reads text alone"):
        ask(client, part(saved("red")))
    engine.close()


def test_embeddings_from_python(export):
    generator = nibble.Core().compile_model(export).create_generator()
    rows = np.eye(265)[[70]]
    assert generator.generate([9, 9], max_new_tokens=1, embeddings=[(1, rows)]).tokens == [70]
    for given, cause in [
        ((0, rows[:, :9]), "rows, 265"),
        ((rows, 0), "a tuple of the first token"),
        ((0, rows, None, True), "'everywhere', not 'True'"),
        (nibble.PromptEmbeddings(0, rows, look_ahead="in_windows"), "whose requests share steps"),
    ]:
        with pytest.raises(nibble.Error, match=cause):
            generator.generate([9, 9], embeddings=[given])
