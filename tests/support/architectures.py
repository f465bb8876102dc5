"""Tiny random models of many architectures, and the sequences that they are compared on."""

import copy

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 5, "head_dim": 8}
# Each with its options, and whether the engine runs it.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
LATENT |= {"intermediate_size": 48, "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
QWEN3_5 = GROUPED | LINEAR | {"head_dim": 32, "rope_parameters": ROPE}
FALCON_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
NEMOTRON = {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"]}
NEMOTRON |= {"num_hidden_layers": 5, "head_dim": 8, "ssm_state_size": 8, "mamba_num_heads": 4, "mamba_head_dim": 8}
NEMOTRON |= {"n_groups": 2, "chunk_size": 16, "n_routed_experts": 4, "moe_intermediate_size": 16}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 16}
# Its layer without positions scales queries from the tenth token on, and the other attends in chunks.
LLAMA4 = GROUPED | {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0]}
LLAMA4 |= {"floor_scale": 10, "attention_chunk_size": 16}
GEMMA4 = GROUPED | WINDOW | {"num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"], "global_head_dim": 16}
GEMMA4 |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 5.0}
ARCHITECTURES = {
    "llama": (GROUPED, True),
    "mistral": (GROUPED | WINDOW, True),
    "mixtral": (GROUPED | LOCAL_EXPERTS, True),
    "gemma": (GROUPED | {"head_dim": 8}, True),
    "gemma2": (GROUPED | WINDOW | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}, True),
    "gemma3_text": (GROUPED | WINDOW | MIXED, True),
    "qwen2": (GROUPED | WINDOW | MIXED | {"use_sliding_window": True}, True),
    "qwen2_moe": (GROUPED | EXPERTS | {"shared_expert_intermediate_size": 16}, True),
    "qwen3": (GROUPED | {"head_dim": 8}, True),
    "qwen3_moe": (GROUPED | EXPERTS, True),
    "deepseek_v3": (LATENT | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, True),
    "phi": (GROUPED, True),
    "phi3": (GROUPED, True),
    "smollm3": (GROUPED | {"no_rope_layers": [1, 0]}, True),
    "olmo2": (GROUPED, True),
    "olmoe": (GROUPED | {"num_experts": 4, "num_experts_per_tok": 2}, True),
    "granite": (GROUPED | {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3}, True),
    "cohere2": (GROUPED | {"sliding_window": 5} | MIXED, True),
    "glm4": (GROUPED | {"head_dim": 8}, True),
    "stablelm": (GROUPED, True),
    "starcoder2": (GROUPED | {"sliding_window": 5}, True),
    "gpt2": ({}, True),
    "gpt_neox": ({"intermediate_size": 48}, True),
    "gpt_bigcode": ({}, True),
    "opt": ({"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0}, True),
    "gpt_oss": (GROUPED | WINDOW | LOCAL_EXPERTS, True),
    "gpt_neo": ({"attention_types": [[["global", "local"], 1]], "window_size": 5}, False),
    "gptj": ({"rotary_dim": 4}, True),
    "falcon": ({}, True),
    "bloom": ({}, False),
    "lfm2": (GROUPED | {"layer_types": ["conv", "full_attention"]}, True),
    "qwen3_next": (GROUPED | EXPERTS | LINEAR, True),
    "falcon_h1": (GROUPED | FALCON_MAMBA | {"head_dim": 8}, True),
    "nemotron_h": (GROUPED | NEMOTRON, True),
    "llama4_text": (LLAMA4, True),
    "qwen3_5": (QWEN3_5, True),
    "qwen3_5_moe": (QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 16}, True),
    "gemma3": (GROUPED | WINDOW | MIXED, True),
    "gemma4": (GEMMA4, True),
    "mistral3": (GROUPED | {"model_type": "mistral", "head_dim": 8}, True),
    "llama4": (LLAMA4, True),
}
# For a multimodal model, the options above are its text model's, and these are the rest.
EYE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EYE |= {"image_size": 28, "patch_size": 14}
QWEN_EYE = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
QWEN_EYE |= {"patch_size": 4, "num_position_embeddings": 16}
LLAMA4_EYE = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
MULTIMODAL = {
    "qwen3_5": {"vision_config": QWEN_EYE},
    "qwen3_5_moe": {"vision_config": QWEN_EYE},
    "gemma3": {"vision_config": EYE, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": EYE | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}},
    "mistral3": {"vision_config": EYE | {"model_type": "pixtral", "head_dim": 8}, "image_token_index": 1000},
    "llama4": {"vision_config": EYE | LLAMA4_EYE},
}


def random_model(name, head=None, **changes):
    torch.manual_seed(0)
    options = SIZES | ARCHITECTURES[name][0] | changes
    if name == "gemma4":
        options["vocab_size_per_layer_input"] = options["vocab_size"]
    if name in MULTIMODAL:
        options, head = {"text_config": options, **MULTIMODAL[name]}, head or AutoModelForImageTextToText
    config = AutoConfig.for_model(name, **copy.deepcopy(options))
    # Transformers' fused attention leaves soft-capping out.
    model = (head or AutoModelForCausalLM).from_config(config, attn_implementation="eager").eval()
    # Norms start as ones or zeros, which would hide what is done with their weights.
    for weight in (weight for weight in model.parameters() if weight.dim() == 1):
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def branching_sequences():
    tokens = torch.randint(3, 64, (5, 40), generator=torch.Generator().manual_seed(1)).tolist()
    trunk = tokens[0][:12]
    return [
        tokens[0],
        trunk + tokens[1][:9],
        trunk + tokens[1][:4] + tokens[2][:20],
        trunk[:7],
        tokens[3][:15],
        tokens[0],
    ]


def gradient(model, loss):
    return torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]
    )


def padded(sequences):
    return {
        "input_ids": pad_sequence([torch.tensor(ids) for ids in sequences], True),
        "attention_mask": pad_sequence([torch.ones(len(ids), dtype=torch.long) for ids in sequences], True),
    }
