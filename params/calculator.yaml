# yaml-language-server: $schema=recipe.schema.json
# An agent that learns when to call a calculator, on reasoning-gym's sums. It needs the `reasoning-gym` extra; see
# docs/guides/agents.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: chatml
seed: 0

stages:
  generate:
    kind: command
    cmd: python params/calculator/generate.py --out "$BURNISH_OUT"

  demonstrations: {kind: prepare, sources: [{stage: generate, path: demonstrations.jsonl}], validation: 0, test: 0}
  problems: {kind: prepare, sources: [{stage: generate, path: problems.jsonl}], validation: 0, test: 0.5}

  # This shows how to call the tool, but most of its answers come without a call.
  sft: {kind: sft, data: demonstrations}

  grpo:
    kind: grpo
    model: sft
    <<: &episodes
      data: problems
      environment: reasoning-gym
      environment_args: {task: chain_sum, max_terms: 3}
      tools: [params/calculator/tool.py:calculate]
      max_turns: 2
      generation: {max_new_tokens: 100}
    trainer: {learning_rate: 1e-5, num_generations: 4}

  eval:
    kind: evaluate
    models: [sft, grpo]
    splits: [test]
    <<: *episodes

  release:
    kind: promote
    evaluation: eval
    metric: success
