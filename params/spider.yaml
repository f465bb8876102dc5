# yaml-language-server: $schema=recipe.schema.json
# A text-to-SQL agent, on Spider. It reads its questions and databases from data/spider; see docs/guides/agents.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: chatml
seed: 0

stages:
  convert:
    kind: command
    cmd: python params/spider/convert.py data/spider/questions.jsonl --out "$BURNISH_OUT"
    deps: [data/spider]

  # Most queries have two wordings, which must not end up in different splits.
  data:
    kind: prepare
    sources: [{stage: convert, path: episodes.jsonl, columns: {same_query: null}}]
    split_by: same_query
    validation: 0
    test: 0.25

  sft:
    kind: sft
    data: data
    limit: 400
    trainer: {num_train_epochs: 2}

  # On questions that SFT has not seen: it has learnt its own by heart.
  grpo:
    kind: grpo
    model: sft
    <<: &episodes
      data: data
      environment: params/spider/database.py:Database
      deps: [data/spider/databases]
      max_turns: 2
      generation: {max_new_tokens: 256}
    skip: 400
    batch_size: 12
    trainer: {learning_rate: 5e-5, num_generations: 4}

  eval:
    kind: evaluate
    models: [sft, grpo]
    splits: [test]
    <<: *episodes

  release:
    kind: promote
    evaluation: eval
    metric: success
