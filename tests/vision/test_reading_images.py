"""Images in the forms that users have them, through `prepare`."""

import base64
import json
import struct
import zlib

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pictures import as_file, as_url, picture
from PIL import Image
from stage_runs import Recorder

from burnish.data.image_files import MAX_PIXELS, read_image, upright_size
from burnish.data.images import image_name
from burnish.data.prepare.prepare import prepare
from burnish.data.prepare.settings import PrepareSettings
from burnish.data.readers.images import ImageReader
from burnish.data.readers.read import read_source
from burnish.data.records import images_of
from burnish.data.sources import Source
from burnish.data.store import SPLITS, read_split
from burnish.errors import UserError
from burnish.kinds.images import image_folders
from burnish.runner.commands import init
from burnish.system.storage import write_bytes, write_lines

RED, GREEN = picture("r"), picture("g")
RED_64 = base64.b64encode(RED).decode()
ANSWER = {"role": "assistant", "content": "red"}
ASKED = {"role": "user", "content": "<image>Colour?", "images": [image_name(RED)]}
QA = {"prompt": "Colour?", "completion": "red"}


@pytest.fixture
def root(tmp_path):
    write_bytes(tmp_path / "data" / "pics" / "red.png", RED)
    write_bytes(tmp_path / "data" / "pics" / "green.png", GREEN)
    return tmp_path


def read(root, *rows, **settings):
    write_lines(root / "data" / "rows.jsonl", rows)
    return list(read_source(Source(path="data/rows.jsonl", **settings), root))


def chat(*parts, **columns):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Colour?"}]}, ANSWER], **columns}


FORMS = {
    "beside the file": QA | {"image": "pics/red.png"},
    "from the workspace": QA | {"images": ["data/pics/red.png"]},
    "from Windows": QA | {"Image": "pics\\red.png"},
    "a list in a cell": QA | {"images": "['pics/red.png']"},
    "bare base64": QA | {"image": RED_64},
    "a data URL": QA | {"image": as_url(RED)},
    "a placeholder": {"prompt": "<image>Colour?", "completion": "red", "image": {"path": "pics/red.png"}},
    "TRL": chat({"type": "image", "text": None}, images=["pics/red.png"]),
    "Transformers": chat({"type": "image", "path": "pics/red.png"}),
    "OpenAI": chat({"type": "image_url", "image_url": {"url": as_url(RED), "detail": "low"}}),
    "OpenAI, a path": chat({"type": "image_url", "image_url": {"url": "pics/red.png"}}),
    "Anthropic": chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": RED_64}}),
    "Gemini": chat({"inline_data": {"mime_type": "image/png", "data": RED_64}}),
    "Bedrock": chat({"image": {"format": "png", "source": {"bytes": RED_64}}}),
    "on a message": {"messages": [{"role": "user", "content": "Colour?", "images": ["pics/red.png"]}, ANSWER]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_one_record_and_its_folder_is_watched(root, form):
    (row,) = read(root, FORMS[form])
    assert (row.record, row.notes) == ({"messages": [ASKED, ANSWER]}, ())
    watched = image_folders(Source(path="data/rows.jsonl"), root, root / "cache")
    assert watched == (["data/pics"] if "red.png" in json.dumps(FORMS[form]) else [])


def test_a_column_or_a_template_can_be_named(root):
    for columns in ({"image": "file"}, {"images": "pics/{{ id }}.png"}):
        (row,) = read(root, QA | {"file": "pics/red.png", "id": "red"}, columns=columns)
        assert row.record["messages"] == [ASKED, ANSWER]
        assert image_folders(Source(path="data/rows.jsonl", columns=columns), root, root / "cache") == ["data/pics"]


def test_bytes_in_parquet_and_in_a_saved_dataset(root):
    pq.write_table(pa.Table.from_pylist([QA | {"image": RED}, QA | {"image": b"junk"}]), root / "bare.parquet")
    rows = datasets.Dataset.from_list([QA | {"image": {"bytes": one, "path": "gone.png"}} for one in (RED, b"junk")])
    rows = rows.cast_column("image", datasets.Image())
    rows.to_parquet(root / "column.parquet")
    rows.save_to_disk(root / "saved")
    for path in ("bare.parquet", "column.parquet", "saved"):
        good, broken = read_source(Source(path=path), root)
        assert good.record == {"messages": [ASKED, ANSWER]}
        assert "the image in the row is in none of the formats" in broken.rejected


def test_a_row_may_have_several_images_or_none(root):
    turns = [{"role": "user", "content": "<image> or <image>?"}, ANSWER, {"role": "user", "content": "<image>"}, ANSWER]
    files = ["pics/red.png", "pics/green.png", "pics/red.png"]
    several, none = read(root, {"messages": turns, "images": files}, QA | {"images": []})
    by_turn = [turn.get("images") for turn in several.record["messages"]]
    assert by_turn == [[image_name(RED), image_name(GREEN)], None, [image_name(RED)], None]
    assert images_of(none.record) == []


def test_text_that_only_looks_like_an_image_stays_text(root):
    rows = read(root, QA | {"image": "ubuntu:22.04"}, {"prompt": "What is SVG's <image>?", "completion": "A tag."})
    assert rows[0].record["image"] == "ubuntu:22.04"
    assert rows[1].record["messages"][0] == {"role": "user", "content": "What is SVG's <image>?"}
    assert image_folders(Source(path="data/rows.jsonl"), root, root / "cache") == []
    (left_out,) = read(root, QA | {"image": "pics/red.png"}, columns={"image": None})
    assert images_of(left_out.record) == []


def test_a_column_of_images_has_no_mere_text(root):
    write_bytes(root / "data" / "pics" / "green", GREEN)
    rows = [QA | {"image": name} for name in ("pics/red.png", "pics/green", "scan.pdf")]
    _, bare, scan, marked = read(root, *rows, QA | {"prompt": "<image>Colour?"})
    assert images_of(bare.record) == [image_name(GREEN)]
    assert "neither beside" in scan.rejected and "0 image(s), and 1 place(s)" in marked.rejected

    rows = read(root, *(QA | {"image": f"[{name}]", "page": f'<img src="{as_url(RED)}">'} for name in "abc"))
    assert all(row.record for row in rows) and "`columns: {image: image}`" in rows[0].notes[0]


def test_a_folder_of_captions_is_told_how_to_be_read(root):
    rows = read(root, *({"file_name": f"pics/{name}.png", "text": f"It is {name}."} for name in ("red", "green")))
    assert """`columns: {image: file_name, prompt: "{{ 'Describe it.' }}", completion: text}`""" in rows[0].notes[0]


def test_init_takes_the_images_along_and_chooses_a_model_that_sees(root, monkeypatch):
    monkeypatch.setattr(init, "write_dvc_file", lambda _: None)
    monkeypatch.setattr(init, "read_graph", lambda *_: None)  # which would ask the Hub for the model's commit
    read(root, QA | {"image": "pics/red.png"})
    recipe = init.make_starter(root / "new", root / "data" / "rows.jsonl", None, {})
    assert "SmolVLM" in (root / "new" / recipe).read_text()
    assert [file.name for file in (root / "new" / "data" / "pics").iterdir()] == ["red.png"]


def huge_png():
    """A header that claims more pixels than are allowed, and no pixels."""
    header = b"IHDR" + struct.pack(">II", 9000, MAX_PIXELS // 8000) + RED[24:29]
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


def moving_gif():
    frames = [Image.new("RGB", (4, 4), colour) for colour in ("red", "blue")]
    return as_file(frames[0], "GIF", save_all=True, append_images=frames[1:])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (QA | {"image": "pics/blue.png"}, '"pics/blue.png" is neither beside the data file nor in the workspace'),
        (QA | {"image": "x" * 5000 + ".png"}, "is neither beside"),
        (QA | {"image": as_url(RED[:200])}, "is broken"),
        (QA | {"image": "data:image/png;base64,A"}, "base64 is broken"),
        (QA | {"image": as_url(huge_png())}, "more than 64,000,000 pixels"),
        (QA | {"image": as_url(moving_gif())}, "several frames"),
        (QA | {"image": "https://example.com/a.png"}, "is on the web"),
        (QA | {"image": "https://example.com/a?w=200"}, "set `columns: {image: null}`"),
        (QA | {"images": [7]}, "neither a path nor a data URL"),
        (QA | {"prompt": "<image><image>", "image": "pics/red.png"}, "1 image(s), and 2 place(s)"),
        (QA | {"prompt": "<image>", "image": None}, "0 image(s), and 1 place(s)"),
        (chat({"type": "image"}), "0 image(s), and 1 place(s)"),
        (QA | {"completion": [{"type": "image", "path": "pics/red.png"}]}, "outside the user's turns"),
        ({"text": "A red square.", "image": "pics/red.png"}, "an image and no prompt"),
        (QA | {"photo": as_url(RED)}, "set `columns: {image: photo}`"),
        (QA | {"audio": "a.wav"}, "the row has `audio`"),
        (QA | {"videos": ["a.mp4"]}, "the row has `videos`"),
        (chat({"type": "input_audio", "input_audio": {"data": "AA=="}}), "neither text nor an image"),
        (chat({"inline_data": {"mime_type": "video/mp4", "data": "AA=="}}), "neither text nor an image"),
    ],
)
def test_a_bad_row_is_rejected_with_the_reason(root, row, reason):
    assert reason in read(root, row)[0].rejected


def test_an_image_reads_as_a_person_sees_it():
    tall = Image.new("RGB", (2, 4), "white")
    tall.putpixel((0, 0), (0, 0, 0))
    exif = Image.Exif()
    exif[0x0112] = 6
    for file_format in ("PNG", "TIFF", "JPEG"):
        on_its_side = as_file(tall.rotate(90, expand=True), file_format, exif=exif, quality=100)
        assert upright_size(on_its_side) == (2, 4)
        assert np.abs(np.array(read_image(on_its_side), int) - np.array(tall)).max() < 20
    seen_as = [
        (as_file(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (as_file(Image.new("P", (2, 2), 0), "GIF", transparency=0), (255, 255, 255)),
        (as_file(Image.new("L", (2, 2), 100)), (100, 100, 100)),
        (as_file(Image.new("I;16", (2, 2), 100 * 257)), (100, 100, 100)),
        (as_file(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    ]
    for content, colour in seen_as:
        assert read_image(content).getpixel((0, 0)) == pytest.approx(colour, abs=2)


def prepared(root, out="out", images=None, **settings):
    settings = PrepareSettings.model_validate({"sources": ["data/rows.jsonl"]} | settings)
    reporter = Recorder()
    prepare(settings, lambda _: (root, None), root / out, 0, None, reporter, images or ImageReader((root,)))
    return {split: list(read_split(root / out / "data", split)) for split in SPLITS}, reporter


def questions(count, images_of_row):
    return [
        {
            "prompt": question,
            "completion": "so",
            "images": [as_url(picture("r", n)) for n in images_of_row(index)],
        }
        for index in range(count)
        for question in ("What is the colour of the shape in it?", "Why?", "Why?")
    ]


@pytest.mark.parametrize("settings", [{}, {"dedup": "near", "decontaminate": {"ngram": 4}}])
def test_one_prompt_with_two_images_is_two_rows_and_an_image_stays_in_one_split(root, settings):
    # Each row has an image of its own, and shares another with its neighbour.
    write_lines(root / "data" / "rows.jsonl", questions(40, lambda index: (index, 100 + index // 2)))
    splits, _ = prepared(root, validation=0.25, test=0.25, **settings)
    assert sum(map(len, splits.values())) == 80
    names = [{name for record in records for name in images_of(record)} for records in splits.values()]
    assert all(names)
    assert sum(map(len, names)) == len(list((root / "out" / "data" / "images").iterdir())) == 60


def test_only_the_images_of_kept_rows_are_stored_and_a_later_prepare_takes_them_along(root):
    write_lines(root / "data" / "rows.jsonl", questions(20, lambda index: [index]))
    first, _ = prepared(root, sources=[{"path": "data/rows.jsonl", "limit": 10}], validation=0, test=0)
    second, _ = prepared(root, "again", sources=["out/data"], validation=0, test=0)
    assert first == second
    for out in ("out", "again"):
        assert len(list((root / out / "data" / "images").iterdir())) == 5


def test_an_image_in_two_splits_is_reported(root):
    write_lines(root / "data" / "rows.jsonl", [QA | {"image": "pics/red.png"}])
    write_lines(root / "data" / "held.jsonl", [QA | {"prompt": "Shape?", "image": "pics/red.png"}])
    sources = ["data/rows.jsonl", {"path": "data/held.jsonl", "into": "test"}]
    assert prepared(root, sources=sources, validation=0, test=0)[1].said("1 held-out rows share an image")


def test_an_image_that_dvc_does_not_watch_is_an_error(root):
    write_lines(root / "data" / "rows.jsonl", [QA | {"image": "pics/red.png"}])
    with pytest.raises(UserError, match="Add its folder to the stage's `deps`"):
        prepared(root, images=ImageReader((root,), watched=(root / "data" / "rows.jsonl",)))
