# Voice requests to JSON, on the SNIPS data. It reads the published files from data/snips; see docs/snips.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
system: Reply in JSON.
seed: 0
stages:
  convert:
    kind: command
    cmd: python params/snips/convert.py data/snips --out "$BURNISH_OUT"
    deps: [data/snips]
  data:
    kind: prepare
    sources:
      - {stage: convert, path: train.jsonl}
      - {stage: convert, path: test.jsonl, into: test}
    validation: 0.04
    test: 0
  sft:
    kind: sft
    data: data
    limit: 4000
    batch_size: 8
    trainer: {learning_rate: 4e-4, warmup_steps: 20}
  eval:
    kind: evaluate
    models: [sft]
    data: data
    splits: [validation]
    rewards: [json_match, json_fields]
    generation: {max_new_tokens: 100}
