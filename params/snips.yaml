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

  # SFT in two rounds: a quick one, then other rows with larger batches at half the rate.
  sft:
    kind: sft
    data: data
    limit: 4000
    batch_size: 8
    trainer: {learning_rate: 4e-4, warmup_steps: 20}

  sft2:
    kind: sft
    model: sft
    data: data
    skip: 4000
    limit: 6000
    batch_size: 16
    trainer: {learning_rate: 2e-4, warmup_steps: 10}

  # From here on, prompts that SFT has not seen: on its own rows the model makes too few mistakes to learn from.
  pairs:
    kind: sample
    model: sft2
    data: data
    skip: 10000
    limit: 400
    n: 4
    rewards: [json_fields]
    generation: {max_new_tokens: 100}

  reward:
    kind: reward
    model: sft2
    data: pairs
    lora: {r: 16}
    trainer: {learning_rate: 1e-3}

  dpo:
    kind: dpo
    model: sft2
    data: pairs
    lora: {r: 16, lora_alpha: 32}
    trainer: {learning_rate: 6e-4, beta: 0.1}

  grpo:
    kind: grpo
    model: dpo
    data: data
    skip: 10400
    limit: 256
    batch_size: 32
    rewards: [json_fields, json_match, {model: reward, weight: 0.01}]
    generation: {max_new_tokens: 100}
    trainer: {learning_rate: 1e-5, num_generations: 4, scale_rewards: none}

  pick:
    kind: evaluate
    models: [sft2, dpo, grpo]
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
    models: [base, sft2, dpo, grpo]
    data: data
    splits: [test]
    rewards: [json_match, exact_match, json_fields]
    generation: {max_new_tokens: 100}
