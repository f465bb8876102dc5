# Not to be run: the two folders hold only the shapes of Llama 3.1. See docs/guides/memory.md.
model: benchmarks/shapes/llama-3.1-8b
resources: {devices: 8}
stages:
  data:  {kind: prepare, sources: [{path: params/quickstart/requests.jsonl}], test: 0.1}
  small: {kind: sft, data: data, batch_size: 64, max_length: 4096}
  large: {kind: sft, data: data, batch_size: 64, max_length: 4096, model: benchmarks/shapes/llama-3.1-70b}
  long:  {kind: sft, data: data, max_length: 131072, resources: {strategy: fsdp}}
  grpo:  {kind: grpo, data: data, rewards: [json_match], trainer: {beta: 0.04}, resources: {strategy: fsdp}}
  eval:  {kind: evaluate, models: [small, large], data: data, rewards: [json_match]}
