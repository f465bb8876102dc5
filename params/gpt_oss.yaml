# yaml-language-server: $schema=recipe.schema.json
# LoRA on gpt-oss 20B, with the data and the settings of Axolotl's example. It teaches the model to
# reason in other languages. Its MXFP4 weights are trained and saved in bfloat16. It has not run at this size.
model: openai/gpt-oss-20b
stages:
  chats:
    kind: prepare
    sources: [{hub: HuggingFaceH4/Multilingual-Thinking, split: train}]
    validation: 0.05
    test: 0.05
  sft:
    kind: sft
    data: chats
    batch_size: 8
    max_length: 4096
    packing: true
    lora: {r: 8, lora_alpha: 16}
    trainer: {learning_rate: 2e-4, lr_scheduler_type: constant_with_warmup, warmup_steps: 0.1, num_train_epochs: 1}
  eval:
    kind: evaluate
    models: [base, sft]
    data: chats
    metrics: [loss]
