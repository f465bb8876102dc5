"""Test that a vision-language model reads an image's tokens as it reads text, which is what the engine assumes."""

from typing import Any

import torch

from burnish.data.tokenization.image_tokens import PROBE_IMAGE
from burnish.engine.attention import Unsupported
from burnish.models.placement import backbone_of
from burnish.models.vision import ImageInputs


def batch_with_image(images: ImageInputs, text_ids: torch.Tensor) -> torch.Tensor:
    """Return one row, in which a made-up image stands between two pieces of a row of text."""
    tokenizer = images.images
    image_ids = tokenizer.identified(tokenizer.layout(PROBE_IMAGE).token_ids, [PROBE_IMAGE])
    return torch.cat([text_ids[:3], text_ids.new_tensor(image_ids), text_ids[3:6]])[None]


@torch.no_grad()
def plain_hidden_states(images: ImageInputs, input_ids: torch.Tensor) -> torch.Tensor:
    """Return the plain pass's last hidden states, or raise `Unsupported` if the image's tokens are special.

    Both tests are exact, so they hold in any precision.
    """
    if not images.features(PROBE_IMAGE).is_complete:
        raise Unsupported("its vision tower also feeds the inner layers of its text model")
    positions = torch.arange(input_ids.shape[1], device=input_ids.device)
    last = int(positions[input_ids[0] == input_ids.max()][-1])

    def run(shift: float) -> torch.Tensor:
        def shift_last_image_token(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if kwargs.get("position_ids") is not None and (kwargs["position_ids"] != positions).any():
                raise Unsupported("an image's tokens have positions of their own")
            embeddings = kwargs["inputs_embeds"].clone()
            embeddings[0, last, ::2] += shift
            return args, kwargs | {"inputs_embeds": embeddings}

        with backbone_of(images.model).register_forward_pre_hook(shift_last_image_token, with_kwargs=True):
            output = images.inner(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
        return output.last_hidden_state

    hidden = run(0)
    # Only a model that is told which tokens are an image's can mask them differently.
    tokenizer = images.images
    if tokenizer.layout(PROBE_IMAGE).type_keys and not run(10)[0, :last].equal(hidden[0, :last]):
        raise Unsupported("an image's tokens also attend to those after them")
    return hidden
