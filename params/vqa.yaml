# yaml-language-server: $schema=recipe.schema.json
# Questions about pictures of shapes, on easy-VQA. It reads the published files from data/easy_vqa; see docs/results.md.
model: HuggingFaceTB/SmolVLM-256M-Instruct
# The pictures have 64 pixels a side. By default the processor would enlarge each to 17 tiles of 512.
image_processor:
  do_image_splitting: false
  size: {longest_edge: 256}
  max_image_size: {longest_edge: 256}
  image_seq_len: 16
seed: 0

stages:
  # Each row is a list: the question, the answer, and the number of the picture.
  data:
    kind: prepare
    sources:
      - path: data/easy_vqa/train/questions.json
        columns: &columns {prompt: 0, completion: 1, image: "images/{{ row['2'] }}.png"}
        limit: 6000
      - {path: data/easy_vqa/test/questions.json, columns: *columns, into: test}
    validation: 0.05
    test: 0

  sft: {kind: sft, data: data, batch_size: 32, group_by_image: true}

  eval:
    kind: evaluate
    models: [base, sft]
    data: data
    rewards: [exact_match, normalised_match]
    generation: {max_new_tokens: 6}

  release: {kind: promote, evaluation: eval, min: {exact_match: 0.9}}
