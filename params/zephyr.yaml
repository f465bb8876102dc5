# yaml-language-server: $schema=recipe.schema.json
# SFT and DPO after Zephyr, with LoRA for one large GPU. It has not run at this size.
model: mistralai/Mistral-7B-v0.1
chat_template: chatml
stages:
  chats:
    kind: prepare
    sources:
      - {hub: HuggingFaceH4/ultrachat_200k, split: train_sft}
      - {hub: HuggingFaceH4/ultrachat_200k, split: test_sft, into: test, limit: 500}
    validation: 0
    test: 0
  preferences:
    kind: prepare
    sources: [{hub: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}]
    decontaminate: {sources: [{hub: HuggingFaceH4/ultrachat_200k, split: test_sft}]}
    validation: 0.01
    test: 0
  sft:
    kind: sft
    data: chats
    batch_size: 128
    max_length: 2048
    overlong: truncate
    packing: true
    lora: {r: 16, lora_alpha: 16}
    trainer: {learning_rate: 2e-4, lr_scheduler_type: cosine, warmup_steps: 0.1}
  dpo:
    kind: dpo
    model: sft
    data: preferences
    batch_size: 32
    max_length: 1024
    lora: {r: 128, lora_alpha: 128}
    validation: {keep: last}
    trainer: {learning_rate: 5e-6, beta: 0.01, lr_scheduler_type: cosine, warmup_steps: 0.1}
  eval:
    kind: evaluate
    models: [base, sft, dpo]
    data: chats
    splits: [test]
    metrics: [loss, length, stops]
    generation: {max_new_tokens: 1024}
