# Each combination of the values under `matrix` is one image.
# `imagebuild plan` shows which can work, and `imagebuild build` builds and verifies them.
version: 1

# repository: ghcr.io/acme/ml      # where images are tagged and pushed; default: imagebuild

matrix:
  framework: [torch==2.8.0]        # also tensorflow, jax, paddle and onnxruntime
  cuda: [12.8]
  python: [3.12]
  # cudnn: [auto, 9.12]            # auto is what the framework asks for
  # nccl: [auto]

# Name your hardware, and what cannot run on it is refused before any download.
# targets: {gpus: [A100, H800], driver: 535.104.05}

# packages:
#   apt: [git]
#   pip: [transformers]

# addons: [jupyter]                # also devel, deepspeed, apex, openmpi and spark

# Commands that must pass in the container before an image gets its tag.
# tests: ["python -c 'import transformers'"]

# What every launcher applies. These are the defaults.
# runtime: {shm_size: 8g, memlock: unlimited, stack: 64m, ipc: private}
