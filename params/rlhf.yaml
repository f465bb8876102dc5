# yaml-language-server: $schema=recipe.schema.json
# SFT, a reward model and PPO on Reddit summaries, for one large GPU. It has not run at
# this size.
model: EleutherAI/pythia-1b-deduped
chat_template: chatml
stages:
  summaries:
    kind: prepare
    sources: [{hub: trl-lib/tldr, split: train}, {hub: trl-lib/tldr, split: test, into: test}]
    validation: 0
    test: 0
  comparisons:
    kind: prepare
    sources: [{hub: trl-lib/tldr-preference, split: train}]
    decontaminate: {sources: [{hub: trl-lib/tldr, split: test}]}
    validation: 0.02
    test: 0
  sft:
    kind: sft
    data: summaries
    batch_size: 128
    trainer: {learning_rate: 3e-6, lr_scheduler_type: cosine}
  reward:
    kind: reward
    model: sft
    data: comparisons
    batch_size: 64
    validation: true
    trainer: {learning_rate: 3e-6, lr_scheduler_type: cosine, center_rewards_coefficient: 0.01}
  ppo:
    kind: ppo
    model: sft
    data: summaries
    batch_size: 512
    rewards: [{model: reward}]
    value_model: reward
    generation: {max_new_tokens: 53, temperature: 0.7}
    trainer: {learning_rate: 3e-6, num_iterations: 4, kl_coef: 0.05, missing_eos_penalty: 1}
  eval:
    kind: evaluate
    models: [sft, ppo]
    data: summaries
    splits: [test]
    rewards: [{model: reward}]
    metrics: [kl, length, stops]
    generation: {max_new_tokens: 53}
