# yaml-language-server: $schema=recipe.schema.json
# Voice requests to JSON, on the SNIPS data. It reads the published files from data/snips; see docs/results.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
system: Reply in JSON.
seed: 0

stages:
  convert:
    kind: command
    cmd: python params/snips/convert.py data/snips --out "$BURNISH_OUT"
    deps: [data/snips]

  # The 700 published validation requests are the test split. Our validation rows come from the training files.
  data:
    kind: prepare
    sources:
      - {stage: convert, path: train.jsonl}
      - {stage: convert, path: test.jsonl, into: test}
    validation: 0.04
    test: 0

  sft:
    kind: sft
    data: data
    limit: 12000
    batch_size: 32
    trainer: {learning_rate: 2.5e-4, num_train_epochs: 3}

  # From here on, prompts that SFT has not seen: on its own rows the model makes too few mistakes to learn from.
  pairs:
    kind: sample
    model: sft
    data: data
    skip: 12000
    limit: 600
    n: 4
    rewards: [json_fields]
    generation: {max_new_tokens: 100}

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
    trainer: {learning_rate: 6e-4, beta: 0.1}

  grpo:
    kind: grpo
    model: dpo
    data: data
    skip: 12600
    limit: 320
    batch_size: 32
    rewards: [json_fields, json_match, {model: reward, weight: 0.01}]
    generation: {max_new_tokens: 100}
    trainer: {learning_rate: 1e-5, num_generations: 4, scale_rewards: none}

  pick:
    kind: evaluate
    models: [sft, dpo, grpo]
    data: data
    splits: [validation]
    rewards: [json_match, json_fields]
    generation: {max_new_tokens: 100}

  release:
    kind: promote
    evaluation: pick
    metric: json_match

  eval:
    kind: evaluate
    models: [base, sft, dpo, grpo]
    data: data
    splits: [test]
    rewards: [json_match, exact_match, json_fields]
    generation: {max_new_tokens: 100}
