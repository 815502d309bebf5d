# Written by the first release, like every file below this folder. The locks are cut short.
format: 1
defaults:
  python: "3.11"
  base: python:3.11-slim-trixie@sha256:0dd364ba7e10242f07755449e3a3d0e35f9efd987952737b90def6709ab0c5ce
stacks:
  vllm0.35-cu130:
    cuda: "13.0"
    vllm: 0.35.0
    torch: 2.14.0
    flashinfer: 0.7.6.post1
    as-of: 2026-12-09
    targets: [sm75]
    require: {sm75: compile}
  vllm0.30-cpu:
    vllm: 0.30.0
    torch: 2.13.0+cpu
    targets: [cpu-avx512, cpu-avx2]
    features: [soft-capping]
    omit: {torchvision: unused, torchaudio: unused, torchcodec: unused}
