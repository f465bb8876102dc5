# yaml-language-server: $schema=recipe.schema.json
# Teach a small model to turn requests to a home assistant into JSON. The data is synthetic; see
# quickstart/generate.py. Its demonstrations are often chatty or malformed, as logged answers are, so SFT
# learns the task with those faults, and the stages after it have them to train away.
model: HuggingFaceTB/SmolLM2-135M-Instruct
system: Reply in JSON.
seed: 0

stages:
  data:
    kind: prepare
    sources: [{path: params/quickstart/requests.jsonl}]
    validation: 0.1
    test: 0.15

  sft:
    kind: sft
    data: data
    limit: 200
    batch_size: 8
    trainer: {learning_rate: 3e-4, num_train_epochs: 1}

  # The SFT model answers prompts that it has not seen, and its best answer to each is paired with its worst.
  pairs:
    kind: sample
    model: sft
    data: data
    skip: 200
    limit: 64
    n: 4
    rewards: [json_fields]
    keep: pairs
    generation: {max_new_tokens: 32}

  reward:
    kind: reward
    model: sft
    data: pairs
    lora: {r: 16}
    trainer: {learning_rate: 1e-3}

  dpo:
    kind: dpo
    model: sft
    data: pairs
    lora: {r: 16, lora_alpha: 32}
    trainer: {learning_rate: 3e-4, beta: 0.1}

  grpo:
    kind: grpo
    model: dpo
    data: data
    skip: 264
    limit: 48
    batch_size: 6
    rewards: [json_fields, {model: reward, weight: 0.1}]
    generation: {max_new_tokens: 32}
    lora: {r: 16, lora_alpha: 32}
    trainer: {learning_rate: 5e-4, num_generations: 4}

  # Sampled, as a served model's answers often are. Greedy answers would hide a fault that comes one time in three.
  eval:
    kind: evaluate
    models: [base, sft, dpo, grpo]
    data: data
    rewards: [json_match, json_fields]
    generation: {max_new_tokens: 32, temperature: 1}

  release:
    kind: promote
    evaluation: eval
    metric: json_match
