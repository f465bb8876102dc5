"""The recipe's `system`, `chat_template` and `template_args`, and what a saved model keeps of them."""

import pytest
from tiny_tokenizers import (
    TURNS,
    assistant,
    plain_ids,
    supervised,
    system,
    tiny_encoder,
    tiny_tokenizer,
    user,
    weather_tools,
)
from transformers import AutoTokenizer, GenerationConfig

from burnish.data.tokenization.chat import ChatFormat
from burnish.data.tokenization.encoder import Encoder
from burnish.errors import SettingError, UserError

CHAT = [user("one?"), assistant("first")]
CHATML = ChatFormat(chat_template="chatml")
WITH_TONE = "{{ tone_of_voice | default('plain') }}:" + TURNS
AWKWARD = 'It\'s "JSON" \\n {{ x }} {% raw %} #}\n{# end of burnish defaults #}\n é'


def prompt_text(encoder, messages):
    return encoder.decode(encoder.prompt({"prompt": messages}))


@pytest.mark.parametrize("writes_bos", [True, False])
@pytest.mark.parametrize("adds_bos", [True, False])
def test_bos_is_neither_doubled_nor_lost_under_a_template_from_elsewhere(tmp_path, adds_bos, writes_bos):
    (tmp_path / "own.jinja").write_text("{{ bos_token }}" * writes_bos + TURNS)
    encoder = tiny_encoder(None, ChatFormat(chat_template=str(tmp_path / "own.jinja")), adds_bos=adds_bos)

    for ids in (
        encoder.prompt({"prompt": CHAT[:1]}),
        encoder.conversation(CHAT),
        encoder.demonstration({"messages": CHAT})[0].input_ids,
        plain_ids(encoder.tokenizer, CHAT),
    ):
        assert encoder.decode(ids).partition("<|open|>")[0] == "<s>" * (adds_bos or writes_bos)


def test_bos_is_not_doubled_under_the_models_own_template():
    encoder = tiny_encoder("{{ bos_token }}" + TURNS, adds_bos=True)
    assert encoder.decode(encoder.demonstration({"messages": CHAT})[0].input_ids).startswith("<s><|open|>")


def test_a_model_without_a_template_asks_for_one():
    with pytest.raises(UserError, match="Set `chat_template`"):
        tiny_encoder(None).demonstration({"messages": CHAT})


def test_a_model_without_a_template_gains_its_markers_and_its_stop_token():
    tokenizer = tiny_tokenizer(None)
    size = len(tokenizer)
    encoder = Encoder(tokenizer, CHATML)

    assert encoder.added_token_ids == [size, size + 1]
    assert encoder.decode(encoder.added_token_ids) == "<|im_start|><|im_end|>"
    assert encoder.decode(encoder.stop_ids) == "<|im_end|></s>"
    assert supervised(encoder, encoder.demonstration({"messages": CHAT})) == [["first<|im_end|>"]]


def test_markers_that_a_base_model_only_reserves_count_as_new():
    tokenizer = tiny_tokenizer(None, special=["<|im_start|>", "<|im_end|>", "<|unused|>"])
    size = len(tokenizer)
    encoder = Encoder(tokenizer, CHATML)

    assert len(tokenizer) == size
    assert encoder.decode(encoder.added_token_ids) == "<|im_start|><|im_end|>"


def test_the_system_prompt_serves_only_rows_that_bring_none():
    encoder = tiny_encoder(chat=ChatFormat(system="default"))
    assert prompt_text(encoder, CHAT[:1]) == prompt_text(tiny_encoder(), [system("default"), CHAT[0]])
    assert "default" not in prompt_text(encoder, [system("mine"), CHAT[0]])


def test_the_format_travels_with_the_saved_tokenizer(tmp_path):
    encoder = tiny_encoder(WITH_TONE, ChatFormat(system=AWKWARD, template_args={"tone_of_voice": AWKWARD}))
    encoder.save(tmp_path)
    served = AutoTokenizer.from_pretrained(tmp_path)
    trained = encoder.prompt({"prompt": CHAT[:1]})

    assert encoder.decode(trained).startswith(f"{AWKWARD}:<|open|>system\n{AWKWARD}<|close|>")
    assert plain_ids(served, CHAT[:1], add_generation_prompt=True) == trained
    assert Encoder.load(tmp_path, ChatFormat()).prompt({"prompt": CHAT[:1]}) == trained
    overridden = served.apply_chat_template([system("mine"), *CHAT], tokenize=False, tone_of_voice="dry")
    assert overridden.startswith("dry:<|open|>system\nmine<|close|>\n<|open|>user")


def test_a_later_stage_with_the_same_format_changes_nothing(tmp_path):
    chat = ChatFormat(system="be brief", chat_template="chatml")
    first = tiny_encoder(None, chat, adds_bos=True)
    first.save(tmp_path)
    second = Encoder.load(tmp_path, chat)

    assert second.digest == first.digest
    assert second.added_token_ids == []


def test_a_later_stages_system_prompt_replaces_the_saved_one(tmp_path):
    tiny_encoder(WITH_TONE, ChatFormat(system="old", template_args={"tone_of_voice": "dry"})).save(tmp_path)
    text = prompt_text(Encoder.load(tmp_path, ChatFormat(system="new")), CHAT[:1])
    assert text.startswith("dry:<|open|>system\nnew<|close|>\n<|open|>user")


def test_a_models_template_for_tools_is_used_for_rows_with_tools():
    templates = {"default": TURNS, "tool_use": "{{ tools | tojson }}" + TURNS}
    encoder = Encoder(tiny_tokenizer(templates), ChatFormat(system="be brief"))
    ids = encoder.conversation(CHAT, weather_tools())

    assert ids == plain_ids(encoder.tokenizer, CHAT, tools=weather_tools())
    assert "weather" in encoder.decode(ids)


def test_the_generation_configs_stop_tokens_are_kept(tmp_path):
    tokenizer = tiny_tokenizer(special=["<|open|>", "<|close|>", "<|halt|>"])
    tokenizer.save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(["<|halt|>"])).save_pretrained(tmp_path)
    encoder = Encoder.load(tmp_path, ChatFormat())
    assert encoder.decode(encoder.stop_ids) == "<|close|></s><|halt|>"


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (ChatFormat(chat_template="chatlm"), "Did you mean chatml"),
        (ChatFormat(chat_template="absent.jinja"), "is not a file"),
        (ChatFormat(template_args={"messages": []}), "comes from each conversation"),
        (ChatFormat(template_args={"a-b": 1}), "cannot be the name"),
        (ChatFormat(template_args={"tone_of_vioce": "dry"}), "Did you mean tone_of_voice"),
    ],
)
def test_a_wrong_setting_is_named(chat, message):
    with pytest.raises(SettingError, match=message):
        tiny_encoder(WITH_TONE, chat)


def test_an_argument_meant_for_another_models_template_is_allowed():
    encoder = tiny_encoder(chat=ChatFormat(template_args={"enable_thinking": False}))
    assert prompt_text(encoder, CHAT[:1]) == prompt_text(tiny_encoder(), CHAT[:1])


def test_a_syntax_error_in_a_template_gives_its_line(tmp_path):
    (tmp_path / "broken.jinja").write_text("fine\n{% for %}")
    with pytest.raises(SettingError, match=r"line 2"):
        tiny_encoder(None, ChatFormat(chat_template=str(tmp_path / "broken.jinja")))


def test_a_template_that_refuses_the_system_prompt_fails_at_once():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    with pytest.raises(UserError, match=r"No system role.*Check `system`"):
        tiny_encoder(refusal + TURNS, ChatFormat(system="be brief"))


def test_a_folder_without_a_tokenizer_is_the_users_error(tmp_path):
    with pytest.raises(UserError, match="cannot be loaded"):
        Encoder.load(tmp_path, ChatFormat())
