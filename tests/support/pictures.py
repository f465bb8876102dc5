"""Tiny random vision-language models with their real processors, and rows whose label is a picture's colour."""

import base64
import random
from io import BytesIO

import torch
import transformers
from architectures import ARCHITECTURES, EYE, GROUPED, QWEN_EYE, ROPE, SIZES
from PIL import Image
from tiny_tokenizers import MARKERS, tiny_tokenizer

from burnish.data.images import IMAGES_FOLDER, image_name
from burnish.data.store import write_splits

COLOURS = {"r": (220, 30, 30), "g": (30, 200, 30), "b": (30, 30, 220)}
# Whether the engine runs each on rows with images.
ON_ENGINE = {"idefics3": True, "llava": True, "gemma3": False, "qwen3_5": False, "qwen3_vl": False}
_QWEN = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
_TOKENS = {
    "idefics3": ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    "llava": ("<image>",),
    "gemma3": ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    "qwen3_5": _QWEN,
    "qwen3_vl": _QWEN,
}


def _template(placeholder, takes_plain_text):
    parts = "{% for p in m.content if p is mapping %}{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}"
    plain = "{% if m.content is string %}{{ m.content }}{% endif %}" if takes_plain_text else ""
    turns = "{% for m in messages %}<|open|>{{ m.role }}\n" + plain + parts + "<|close|>{% endfor %}"
    return turns.replace("IMAGE", placeholder) + "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"


def without_video(whole):
    """A video processor needs torchvision."""
    return type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])})


def make_seeing_model(name, folder):
    """Save a model, and return its processor."""
    special = _TOKENS[name]
    named = dict(zip(("boi_token", "image_token", "eoi_token"), special, strict=True)) if name == "gemma3" else {}
    template = _template("".join(special[:3]) if special is _QWEN else special[0], takes_plain_text=name != "llava")
    tokens = {"eos_token": "<|close|>", "pad_token": "</s>"}
    tokenizer = tiny_tokenizer(template, special=MARKERS + special, extra_special_tokens=named, **tokens)
    ids = tokenizer.convert_tokens_to_ids(list(special))
    text = SIZES | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    text |= {"eos_token_id": tokenizer.eos_token_id} | ARCHITECTURES.get(name, (GROUPED,))[0]
    eye, square = EYE | {"patch_size": 7, "initializer_range": 0.1}, {"height": 28, "width": 28}
    if name == "idefics3":
        config = {"vision_config": eye, "scale_factor": 2, "image_token_id": ids[0]}
        edge = {"longest_edge": 28}
        pixels = transformers.Idefics3ImageProcessorPil(size=edge, max_image_size=edge, do_image_splitting=False)
        processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4)
    elif name == "llava":
        config = {"vision_config": eye | {"patch_size": 14}, "image_token_index": ids[0], "vision_feature_layer": -1}
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=square)
        processor = transformers.LlavaProcessor(pixels, tokenizer, 14, "default", num_additional_image_tokens=1)
    elif name == "gemma3":
        config = {"vision_config": eye, "mm_tokens_per_image": 4}
        config |= dict(zip(("boi_token_index", "image_token_index", "eoi_token_index"), ids, strict=True))
        pixels = transformers.Gemma3ImageProcessorPil(size=square)
        processor = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=4)
    else:
        names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
        config = {"vision_config": QWEN_EYE, **dict(zip(names, ids, strict=True))}
        if name == "qwen3_vl":
            text |= {"head_dim": 8, "rope_parameters": ROPE | {"partial_rotary_factor": 1.0}}
            config["vision_config"] = QWEN_EYE | {"deepstack_visual_indexes": [0]}
        pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 600})
        processor = without_video(transformers.Qwen3VLProcessor)(pixels, tokenizer)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, text_config=text, **config)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():  # some start as zeros, which would hide the images
        if not weight.any():
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    processor.chat_template = template
    processor.save_pretrained(folder)
    processor.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)  # its class depends on the model's
    return processor


def picture(colour, seed=0, size=(24, 16)):
    """Return a PNG file of one colour, with some noise."""
    noise = Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))
    return as_file(Image.blend(Image.new("RGB", size, COLOURS[colour]), noise, 0.3))


def as_file(image, file_format="PNG", **options):
    image.save(content := BytesIO(), file_format, **options)
    return content.getvalue()


def as_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def asking(question, *pictures):
    """Return the user's turn, with the pictures' files where `stored` puts their names."""
    turn = {"role": "user", "content": "<image>" * len(pictures) + question}
    return turn | {"images": list(pictures)} if pictures else turn


def saying(text):
    return {"role": "assistant", "content": text}


def colour_chats(count, start=0, is_shuffled=False):
    """Return rows that all ask the same, so that only the picture tells the answer."""
    labels = ["rgb"[index % 3] for index in range(count)]
    shown = random.Random(start).sample(labels, count) if is_shuffled else labels
    return [
        {"messages": [asking("what?", picture(colour, start + index)), saying(label)]}
        for index, (colour, label) in enumerate(zip(shown, labels, strict=True))
    ]


def stored(folder, **splits):
    """Write a dataset whose turns hold image files."""
    (folder / IMAGES_FOLDER).mkdir(parents=True)

    def named(turn):
        for content in turn.get("images", ()):
            (folder / IMAGES_FOLDER / image_name(content)).write_bytes(content)
        return turn | {"images": list(map(image_name, turn["images"]))} if "images" in turn else turn

    def record(row):
        return row | {name: list(map(named, row[name])) for name in ("messages", "prompt") if name in row}

    write_splits(folder, {split: list(map(record, rows)) for split, rows in splits.items()})
    return folder
