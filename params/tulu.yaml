# yaml-language-server: $schema=recipe.schema.json
# SFT, DPO and verifiable rewards after Tülu 3, with LoRA for one large GPU, and GRPO on GSM8K
# in place of its PPO on a wider mixture. It has not run at this size. The model is gated: set HF_TOKEN.
model: meta-llama/Llama-3.1-8B
chat_template: chatml
stages:
  chats:
    kind: prepare
    sources: [{hub: allenai/tulu-3-sft-mixture, split: train}]
    # The mixture holds GSM8K's training problems, from which the validation split is drawn.
    decontaminate: {sources: [{stage: maths, split: validation}, {stage: maths, split: test}], ngram: 8}
    validation: 0.001
    test: 0
  preferences:
    kind: prepare
    sources: [{hub: allenai/llama-3.1-tulu-3-8b-preference-mixture, split: train}]
    decontaminate: {sources: [{stage: maths, split: validation}, {stage: maths, split: test}], ngram: 8}
    validation: 0.002
    test: 0
  maths:
    kind: prepare
    sources:
      - {hub: openai/gsm8k, config: main, split: train}
      - {hub: openai/gsm8k, config: main, split: test, into: test}
    validation: 0.05
    test: 0
  sft:
    kind: sft
    data: chats
    batch_size: 128
    max_length: 4096
    lora: {r: 64, lora_alpha: 64}
    trainer: {learning_rate: 1e-4, num_train_epochs: 2, warmup_steps: 0.03}
  dpo:
    kind: dpo
    model: sft
    data: preferences
    batch_size: 128
    max_length: 2048
    lora: {r: 64, lora_alpha: 64}
    trainer: {learning_rate: 5e-6, loss_type: sigmoid_norm, beta: 5, warmup_steps: 0.1}
  rlvr:
    kind: grpo
    model: dpo
    data: maths
    batch_size: 48
    rewards: [math_match]
    generation: {max_new_tokens: 1024}
    lora: {r: 64, lora_alpha: 64}
    trainer: {learning_rate: 5e-6, num_generations: 16, beta: 0.01}
  eval:
    kind: evaluate
    models: [sft, dpo, rlvr]
    data: maths
    rewards: [math_match]
    generation: {max_new_tokens: 1024}
  release:
    kind: promote
    evaluation: eval
