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
      generation: &twenty_tokens {max_new_tokens: 20, fixed_length: true, temperature: 1}
      rewards:
        - &positive
          model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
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
    limit: 1536
    batch_size: 32
    trainer: {learning_rate: 4.2e-5, beta: 0.14}

  xpo:     {kind: xpo, <<: *task, limit: 480, batch_size: 24, trainer: {learning_rate: 5e-5, beta: 0.12}}
  nash_md: {kind: nash_md, <<: *task, limit: 480, batch_size: 24, trainer: {learning_rate: 5e-5, beta: 0.005}}

  # Variants of GRPO, each on fewer prompts than `grpo`.
  gfpo:
    <<: &variant
      kind: grpo
      <<: *task
      limit: 156
      batch_size: 12
      trainer: &short {learning_rate: 6e-5, beta: 0.04, num_generations: 4}
    filter: {sample: 6, by: reward_per_token}
  gspo_token:
    <<: *variant
    limit: 96
    trainer: {<<: *short, importance_sampling_level: sequence_token, loss_type: grpo, num_iterations: 2, epsilon: 3e-4}
  bema: {<<: *variant, bema: true}
  # A reward of 0 or 1, so that many groups tie: the tone is positive, and no line ends.
  all_of:
    <<: *variant
    rewards: &strict
      - {<<: *positive, weight: 0}
      - {name: regex, args: {pattern: '\A[^\n]*\Z'}, weight: 0, label: one_line}
      - all_of: {positive: 0.9, one_line: 1}
  replay: {<<: *variant, rewards: *strict, replay_buffer: 32}

  # Offline methods, which learn from completions of the base model that the classifier has ranked.
  pairs: {kind: sample, <<: *task, limit: 640, n: 4, keep: pairs}
  best:  {kind: sample, <<: *task, limit: 640, n: 8, keep: best}
  scored: {kind: sample, <<: *task, limit: 280, n: 4, keep: all}

  dpo:   {kind: dpo, data: pairs, trainer: {learning_rate: 3e-5}}
  kto:   {kind: kto, data: pairs, batch_size: 16, trainer: {learning_rate: 3e-5}}
  bco:   {kind: bco, data: pairs, batch_size: 16, trainer: {learning_rate: 3e-5}}
  orpo:  {kind: orpo, data: pairs, trainer: {learning_rate: 5e-5, beta: 1}}
  simpo: {kind: cpo, data: pairs, trainer: {learning_rate: 2e-5, loss_type: simpo, cpo_alpha: 0, beta: 2}}
  best_of_8: {kind: sft, data: best, trainer: {learning_rate: 1e-4, num_train_epochs: 1}}
  ilql:
    kind: ilql
    data: scored
    batch_size: 32
    trainer: {learning_rate: 1e-4, num_train_epochs: 2, head_learning_rate: 0.05, lam: 1, target_rate: 0.5}

  # GKD, with `online_dpo` as the teacher. Half of the completions are the student's own, and half the reviewers'.
  gkd:
    kind: distill
    teacher: online_dpo
    data: openings
    limit: 384
    dataset_share: 0.5
    generation: *twenty_tokens
    batch_size: 24
    trainer: {learning_rate: 1e-4, beta: 0.5}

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
    models: [base, ppo, grpo, rloo, online_dpo, xpo, nash_md, gfpo, gspo_token, bema, all_of, replay,
             dpo, kto, bco, orpo, simpo, best_of_8, ilql, gkd, rlhf]
    splits: [test]
    n: 2
    metrics: [total_kl, loss]
    # GPT-2's logits are so large that their rounding to bfloat16 would count as KL divergence.
    resources: {precision: float32}
