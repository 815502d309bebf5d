# yaml-language-server: $schema=matrix.schema.json
format: 1
# registry: registry.example.com/team/vllm # in GitHub's workflows, the default is the repository's own

defaults:
  python: "3.11"
  base: python:3.11-slim-trixie@sha256:0dd364ba7e10242f07755449e3a3d0e35f9efd987952737b90def6709ab0c5ce

stacks:
  vllm0.35-cu130:
    cuda: "13.0"
    vllm: 0.35.0 # torch and FlashInfer follow what vLLM declares, unless pinned here too
    targets: [t4, a100, l4, h100] # your fleet
    backends: # promises on top of vLLM's default choice; each one is tested
      flash-attn: [a100, l4, h100]
    # A release needs the forward rung, on a real card of each target. If you lack the cards, a
    # virtual one serves your models and compares their numbers, but runs no machine code.
    # Until you choose, an image that passes on virtual cards is tagged as a candidate.
    # require: launch
