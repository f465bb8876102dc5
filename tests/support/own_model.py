"""An architecture that Transformers does not have: each position reads the mean of those up to it."""

import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutput


class MeanConfig(PreTrainedConfig):
    model_type = "running_mean"
    vocab_size: int = 512
    hidden_size: int = 32
    num_hidden_layers: int = 3
    pad_token_id: int | None = None


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = torch.nn.Linear(width, width)

    def forward(self, x):
        return x + self.mix(x.cumsum(dim=1) / torch.arange(1, x.shape[1] + 1)[:, None]).tanh()


class Base(PreTrainedModel):
    config_class, base_model_prefix = MeanConfig, "model"


class MeanModel(Base):
    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.stack = torch.nn.ModuleList(Block(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.post_init()

    def forward(self, input_ids, **_):
        x = self.embed_tokens(input_ids)
        for block in self.stack:
            x = block(x)
        return BaseModelOutputWithPast(last_hidden_state=x)


class MeanForCausalLM(Base, GenerationMixin):
    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = MeanModel(config), torch.nn.Linear(config.hidden_size, config.vocab_size, False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **options):
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids, **options).last_hidden_state))

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **_):
        return {"input_ids": input_ids}


class MeanForSequenceClassification(GenericForSequenceClassification, Base):
    pass


AutoConfig.register(MeanConfig.model_type, MeanConfig)
AutoModel.register(MeanConfig, MeanModel)
AutoModelForCausalLM.register(MeanConfig, MeanForCausalLM)
AutoModelForSequenceClassification.register(MeanConfig, MeanForSequenceClassification)
