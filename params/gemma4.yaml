# yaml-language-server: $schema=recipe.schema.json
# QLoRA on Gemma 4 31B, with the data and the settings of Axolotl's example. It has not run at this size.
model: google/gemma-4-31B-it
template_args: {enable_thinking: false}
stages:
  chats:
    kind: prepare
    sources: [{hub: mlabonne/FineTome-100k, split: "train[:10%]"}]
    validation: 0.02
    test: 0.02
  sft:
    kind: sft
    data: chats
    batch_size: 4
    max_length: 2048
    packing: true
    lora: {r: 16, lora_alpha: 32}
    quantize: nf4
    trainer: {learning_rate: 2e-4, lr_scheduler_type: cosine, warmup_steps: 0.1, num_train_epochs: 1}
  eval:
    kind: evaluate
    models: [base, sft]
    data: chats
    metrics: [loss]
