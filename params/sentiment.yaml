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

  ppo:
    kind: ppo
    <<: &task
      data: openings
      generation: {max_new_tokens: 20, fixed_length: true, temperature: 1}
      rewards:
        - model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
          probability_of: POSITIVE
          with_prompt: true
    batch_size: 48
    train_layers: 2
    trainer: {learning_rate: 3e-4, kl_coef: 0.02}

  eval:
    kind: evaluate
    <<: *task
    models: [base, ppo]
    metrics: [total_kl, loss]
