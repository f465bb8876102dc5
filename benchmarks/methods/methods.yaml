# Every further method once, on real data, at sizes for a CPU. `python benchmarks/methods` runs and measures it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
system: Reply briefly.
stages:
  labels: {kind: prepare, sources: [data/truthfulqa/labels.jsonl], validation: 0, test: 0.2}
  kto:    {kind: kto, data: labels, limit: 192, batch_size: 16, trainer: {learning_rate: 5e-5}}
  bco:    {kind: bco, data: labels, limit: 192, batch_size: 16, trainer: {learning_rate: 5e-5}}

  pairs:  {kind: prepare, sources: [data/pandalm/pairs.jsonl], max_length: 160, validation: 0, test: 0.3}
  orpo:   {kind: orpo, data: pairs, limit: 96, group_by_prompt: true, trainer: {learning_rate: 5e-5, beta: 1}}
  cpo:
    kind: cpo
    data: pairs
    limit: 96
    group_by_prompt: true
    trainer: {learning_rate: 2e-5, loss_type: simpo, cpo_alpha: 0, beta: 2}

  steps:  {kind: prepare, sources: [data/mr_gsm8k/steps.jsonl], max_length: 200, validation: 0, test: 0.2}
  prm:    {kind: prm, data: steps, limit: 96, trainer: {learning_rate: 1e-4}}

  convert: {kind: command, cmd: python params/snips/convert.py data/snips --out "$BURNISH_OUT", deps: [data/snips]}
  snips:
    kind: prepare
    sources: [{stage: convert, path: train.jsonl}, {stage: convert, path: test.jsonl, into: test}]
    validation: 0
    test: 0
  sft: {kind: sft, data: snips, limit: 240, trainer: {learning_rate: 4e-4, warmup_steps: 4}}
  rloo:
    kind: rloo
    <<: &online {model: sft, data: snips, skip: 240, rewards: [json_fields], generation: {max_new_tokens: 48}}
    limit: 48
    trainer: {learning_rate: 2e-5, num_generations: 4, beta: 0}
  online_dpo: {kind: online_dpo, <<: *online, limit: 80, batch_size: 16, trainer: {learning_rate: 2e-5}}
  ppo: {kind: ppo, <<: *online, limit: 128, batch_size: 32, train_layers: 4, trainer: {learning_rate: 1e-4}}
  distill:
    kind: distill
    teacher: sft
    data: snips
    skip: 240
    limit: 128
    generation: {max_new_tokens: 32}
    trainer: {learning_rate: 4e-4, warmup_steps: 2, beta: 0}
  merge: {kind: merge, method: ties, model: sft, models: [rloo, online_dpo, ppo]}
  eval:
    kind: evaluate
    models: [base, sft, rloo, online_dpo, ppo, distill, merge]
    data: snips
    splits: [test]
    limit: 100
    rewards: [json_fields]
    generation: {max_new_tokens: 48}
