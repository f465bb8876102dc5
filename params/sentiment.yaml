# yaml-language-server: $schema=recipe.schema.json
# Every preference and RL method on one task: GPT-2 continues the openings of film reviews, and is rewarded for a
# positive tone. It reads the published files from data/imdb; see docs/results.md.
model: openai-community/gpt2
chat_template: plain
seed: 0

stages:
  convert:
    kind: command
    cmd: python params/sentiment/convert.py data/imdb --out "$BURNISH_OUT"
    deps: [data/imdb]

  openings:
    kind: prepare
    sources:
      - {stage: convert, path: train.jsonl}
      - {stage: convert, path: dev.jsonl, into: validation}
      - {stage: convert, path: test.jsonl, into: test}
    validation: 0
    test: 0

  # Online methods, which learn from the classifier's scores of their own completions.
  ppo:
    kind: ppo
    <<: &task
      data: openings
      generation: {max_new_tokens: 20, fixed_length: true, temperature: 1}
      rewards:
        - model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
          probability_of: POSITIVE
          with_prompt: true
          label: positive
    batch_size: 32
    trainer: {max_steps: 88, learning_rate: 3.4e-5, kl_coef: 0.025, num_iterations: 1}

  grpo:
    kind: grpo
    <<: *task
    limit: 560
    batch_size: 16
    trainer: {learning_rate: 4e-5, beta: 0.04, num_generations: 4}

  rloo:
    kind: rloo
    <<: *task
    batch_size: 16
    trainer: {max_steps: 52, learning_rate: 3.4e-5, beta: 0.02, num_generations: 4}

  online_dpo:
    kind: online_dpo
    <<: *task
    limit: 960
    batch_size: 24
    trainer: {learning_rate: 4.5e-5, beta: 0.12}

  # Offline methods, which learn from completions of the base model that the classifier has ranked.
  pairs: {kind: sample, <<: *task, limit: 640, n: 4, keep: pairs}
  best:  {kind: sample, <<: *task, limit: 640, n: 8, keep: best}

  dpo:   {kind: dpo, data: pairs, trainer: {learning_rate: 3e-5}}
  kto:   {kind: kto, data: pairs, batch_size: 16, trainer: {learning_rate: 3e-5}}
  bco:   {kind: bco, data: pairs, batch_size: 16, trainer: {learning_rate: 3e-5}}
  orpo:  {kind: orpo, data: pairs, trainer: {learning_rate: 5e-5, beta: 1}}
  simpo: {kind: cpo, data: pairs, trainer: {learning_rate: 2e-5, loss_type: simpo, cpo_alpha: 0, beta: 2}}
  best_of_8: {kind: sft, data: best, trainer: {learning_rate: 1e-4, num_train_epochs: 1}}

  # RLHF, which never sees the classifier: a reward model learns from people's rewrites, and GRPO from that model.
  rewrites:
    kind: prepare
    sources: [{stage: convert, path: pairs.jsonl}]
    decontaminate: {sources: [{stage: openings, split: test}, {stage: openings, split: validation}]}
    validation: 0.1
    test: 0.2

  reward:  {kind: reward, data: rewrites}
  ranking: {kind: evaluate, models: [reward], data: rewrites, splits: [test]}

  rlhf:
    kind: grpo
    <<: *task
    rewards: [{model: reward}]
    limit: 400
    batch_size: 16
    trainer: {learning_rate: 5e-5, beta: 0.04, num_generations: 4}

  # To tune a setting, measure on the dev reviews instead: --set 'eval.splits=[validation]'.
  eval:
    kind: evaluate
    <<: *task
    models: [base, ppo, grpo, rloo, online_dpo, dpo, kto, bco, orpo, simpo, best_of_8, rlhf]
    splits: [test]
    n: 2
    metrics: [total_kl, loss]
    # GPT-2's logits are so large that their rounding to bfloat16 would count as KL divergence.
    resources: {precision: float32}
