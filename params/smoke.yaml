# yaml-language-server: $schema=recipe.schema.json
# The whole chain on a tiny random model and made-up rows, offline. It tests the pipeline, not the model.
model: tiny
system: Reply in JSON.
seed: 0
stages:
  tiny:    {kind: command, cmd: python params/smoke/make_model.py, output: model}
  data:    {kind: prepare, sources: [{path: params/smoke/requests.jsonl}], validation: 0.15, test: 0.15}
  sft:     {kind: sft, data: data, batch_size: 8, trainer: {learning_rate: 1e-2, num_train_epochs: 6, warmup_steps: 0}}
  pairs:   {kind: sample, model: sft, data: data, n: 4, rewards: [json_fields], keep: pairs, generation: {max_new_tokens: 24}}
  reward:  {kind: reward, model: sft, data: pairs, trainer: {learning_rate: 1e-3}}
  dpo:     {kind: dpo, model: sft, data: pairs, lora: {r: 8, lora_alpha: 8}, trainer: {learning_rate: 1e-3, beta: 0.1}}
  grpo:
    kind: grpo
    model: dpo
    data: data
    rewards: [json_fields, {model: reward, weight: 0.1}]
    generation: {max_new_tokens: 24}
    trainer: {learning_rate: 3e-4, num_generations: 4}
  eval:    {kind: evaluate, models: [base, sft, dpo, grpo], data: data, rewards: [json_match, json_fields], generation: {max_new_tokens: 24}}
  release: {kind: promote, evaluation: eval, metric: json_fields}
