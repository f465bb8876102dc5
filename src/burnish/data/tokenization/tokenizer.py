"""Load a model's tokenizer and give it the recipe's chat format."""

import difflib
import json
import re
from dataclasses import replace
from pathlib import Path

from jinja2 import TemplateSyntaxError
from tokenizers import AddedToken
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from burnish.data.records import PROMPT_TEMPLATE
from burnish.data.tokenization.chat import ChatDefaults, ChatFormat, split_defaults, with_defaults
from burnish.data.tokenization.template import ChatTemplate, Unencodable
from burnish.data.tokenization.template_probes import (
    USER,
    needs_parts,
    probe_conversation,
    sample_renderings,
    with_its_terms,
)
from burnish.errors import SettingError, UserError

# How control tokens are spelled: <|im_end|>, <start_of_turn>, [INST], and the same with full-width bars.
_MARKER = re.compile(r"<[^<>\s=]*[|\uff5c_][^<>\s=]*>|\[/?[A-Z_]{3,}\]")

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def load_tokenizer(model: str | Path, revision: str | None, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer, which must be backed by the `tokenizers` library."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(
            f"The tokenizer of {model} cannot be loaded. Name a Hub id, or a folder that holds a tokenizer. "
            f"Transformers says: {error}"
        ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"{model} has a {type(tokenizer).__name__}, which does not run on the `tokenizers` library. "
            "Use a copy of the model that has a tokenizer.json."
        )
    # Some multimodal models have a template only for their processor.
    if not tokenizer.chat_template and (text := _text_of(model, "chat_template.json", revision)):
        tokenizer.chat_template = json.loads(text)["chat_template"]
    # How the files were found would otherwise be saved with them.
    for key in ("is_local", "local_files_only"):
        tokenizer.init_kwargs.pop(key, None)
    return tokenizer


def configured_stop_ids(model: str | Path, revision: str | None) -> list[int]:
    """Return the stop tokens of the model's generation config, if it has one."""
    path = cached_file(model, GENERATION_CONFIG_NAME, revision=revision, _raise_exceptions_for_missing_entries=False)
    stops = GenerationConfig.from_pretrained(Path(path).parent).eos_token_id if path else None
    return [stops] if isinstance(stops, int) else list(stops or ())


def template_of(tokenizer: PreTrainedTokenizerBase) -> ChatTemplate:
    """Return the tokenizer's chat template."""
    sources = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
    return with_its_terms(ChatTemplate(*sources, tokenizer.special_tokens_map))


def saved_prompt_template(model: str | Path, revision: str | None) -> str | None:
    """Return the template over columns with which the model's training prompts were made, if it has one."""
    return _text_of(model, PROMPT_TEMPLATE, revision)


def processor_files(model: str | Path, revision: str | None) -> dict[str, str]:
    """Return the texts of a multimodal model's processor configs, by their files' names."""
    files = {}
    for name in _PROCESSOR_FILES:
        if text := _text_of(model, name, revision):
            config = json.loads(text)
            # A template in here would win over the one that burnish saves.
            files[name] = text if config.pop("chat_template", None) is None else json.dumps(config, indent=2)
    return files


def _text_of(model: str | Path, name: str, revision: str | None) -> str | None:
    path = cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path).read_bytes().decode() if path else None


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return what the tokenizer puts in front of raw text: its BOS, or nothing."""
    starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    return [tokenizer.bos_token_id] if starts_with_bos else []


def install_format(tokenizer: PreTrainedTokenizerBase, chat: ChatFormat) -> list[int]:
    """Give the tokenizer the recipe's template and defaults. Return the ids of markers that are new to the model."""
    chat.verify()
    # A tokenizer has one template, or several by name.
    own_templates = tokenizer.chat_template or {}
    if isinstance(own_templates, str):
        own_templates = {"default": own_templates}
    sources: dict[str, str] = {}
    defaults = ChatDefaults()
    for name, source in own_templates.items():
        sources[name], defaults = split_defaults(source)

    added: list[int] = []
    replacement = chat.template_text()
    if replacement is not None:
        template = with_its_terms(ChatTemplate(replacement, replacement, tokenizer.special_tokens_map))
        defaults = replace(defaults, write_bos=_lacks_bos(tokenizer, template))
        added = _add_markers(tokenizer, template, own_sources=list(sources.values()))
        sources = {"default": replacement}
        tokenizer.response_template = None  # it describes the completions of the template that is replaced
    unknown = [token for token in chat.stop_tokens if token not in tokenizer.get_vocab()]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in unknown], True)
    added = sorted([*added, *tokenizer.convert_tokens_to_ids(unknown)])
    _refuse_misspelt_args(chat, " ".join(sources.values()))
    defaults = replace(
        defaults,
        system=defaults.system if chat.system is None else chat.system,
        template_args=defaults.template_args | chat.template_args,
    )
    installed = {
        name: with_defaults(source, defaults, needs_parts(ChatTemplate(source, source, tokenizer.special_tokens_map)))
        for name, source in sources.items()
    }
    tokenizer.chat_template = installed["default"] if list(installed) == ["default"] else installed or None
    return added


def _lacks_bos(tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> bool:
    """Return whether the template leaves out a BOS that this model has seen before every text."""
    try:
        text = template.render(probe_conversation(USER), as_prompt=True)
    except Unencodable as error:
        cause = error.__cause__
        line = f" (line {cause.lineno})" if isinstance(cause, TemplateSyntaxError) else ""
        raise SettingError(("chat_template",), f"fails on a single user message: {cause}{line}") from error
    return bool(leading_ids(tokenizer)) and not text.startswith(tokenizer.bos_token)


def _add_markers(tokenizer: PreTrainedTokenizerBase, template: ChatTemplate, own_sources: list[str]) -> list[int]:
    """Add the template's markers to the tokenizer. Return the ids of those whose embeddings are still untrained."""
    markers = [
        marker
        for marker in dict.fromkeys(_MARKER.findall("".join(sample_renderings(template))))
        # Paired tags such as <tool_call> are markup inside a turn, which plain text serves as well.
        if not marker.startswith("</") and f"</{marker[1:]}" not in template.source
    ]
    known = tokenizer.get_added_vocab()
    missing = [marker for marker in markers if marker not in known]
    tokenizer.add_tokens([AddedToken(marker, special=True, normalized=False) for marker in missing], True)

    # Many base models reserve chat markers that their pretraining never showed them.
    seen = "".join(template.special_tokens.values())
    for source in own_sources:
        seen += "".join(sample_renderings(ChatTemplate(source, source, template.special_tokens)))
    return sorted(
        tokenizer.convert_tokens_to_ids(marker) for marker in markers if marker in missing or marker not in seen
    )


def _refuse_misspelt_args(chat: ChatFormat, source: str) -> None:
    """Raise an error for a name in `template_args` that nearly matches a word of the template.

    Any other name that the template does not read is allowed, since it may be meant for another model's.
    """
    words = set(re.findall(r"\w+", source))
    for name in chat.template_args.keys() - words:
        if nearest := difflib.get_close_matches(name, words, n=1, cutoff=0.85):
            raise SettingError(("template_args", name), f"is not read by the chat template. Did you mean {nearest[0]}?")
