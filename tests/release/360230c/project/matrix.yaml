version: 1
repository: registry.example.com/acme/ml
release: 1.4.0
compression: zstd
scan: {scanner: trivy, fail_on: high, only_fixed: true, exceptions: accepted.txt}
x-cards: &cards {gpus: [A100, H800], driver: 535.104.05}
matrix:
  framework: [torch==2.8.0, tensorflow==2.20.0, jax==0.7.2, onnxruntime==1.23.2]
  cuda: [12.8, 11.7]
  cudnn: auto
  nccl: auto
  python: [3.11, 3.12]
  platform: linux/amd64
exclude:
  - {python: 3.11}
  - "jax*-cuda11.7-*"
include:
  - framework: torch==2.8.0
    cuda: 12.8
    cudnn: 9.12
    nccl: 2.28
    python: 3.12
    name: mpi
    addons: [openmpi]
    targets: *cards
  - framework: torch==1.13.1
    cuda: 11.7
    python: 3.10
    targets: {gpus: [H800]}
    allow: [gpu-arch-unsupported]
  - {framework: paddle==2.6.2, cuda: 11.8, python: 3.10, base: "ubuntu:22.04"}
  - framework: none
    cuda: 12.8
    python: 3.12
    name: service
    addons: [greeter]
    project: {path: service, destination: /srv/app, install: false}
    packages:
      requirements: [{path: service/pyproject.toml, extras: [fast], groups: [tools]}]
      conda: [jq]
      constraint_dependencies: ["urllib3<3"]
      override_dependencies: ["idna>=3"]
      exclude_dependencies: [certifi]
      exclude_newer: 2026-06-01
      extra_build_dependencies: {tool: [cython]}
    verify: {imports: [app], excuse: [click]}
    run: {volumes: ["./data:/data"], ports: ["8000:8000"], environment: {MODE: local}}
    command: python -m app
    user: app
    working_dir: /srv/app
    ports: [8000, 53/udp]
    healthcheck: {test: python -m app, interval: 10s, timeout: 5s, start_period: 2m, retries: 4}
    labels: {org.opencontainers.image.vendor: Acme}
define_addons:
  greeter:
    packages: {pip: [cowsay]}
    system_packages: {apt: [less], dnf: [less]}
    env: {GREETER: on}
    scripts:
      greet: |
        #!/bin/sh
        exec cowsay -t hello
    entrypoint: export GREETED=1
    check: greet
overrides:
  - select: {framework: onnxruntime}
    addons: [jupyter]
  - select: torch2.8.0-cuda12.8-py3.12
    targets: *cards
    runtime: {shm_size: 16g, memlock: 1g, stack: 32m, ipc: host, gpus: required, infiniband: none}
    packages:
      apt: [git]
      pip: ["einops>=0.8"]
      requirements: [requirements.txt]
      source:
        - {name: tool, path: tool, cuda: false, env: {TOOL_FAST: 1}, imports: [tool]}
    files:
      - {source: requirements.txt, destination: /opt/notes/}
    steps: ["echo done > /opt/step"]
    templates: [blocks.j2]
    tests: ["python -c 'import einops, six'"]
env: {GREETING: hello $USER}
launchers: [docker, podman, compose, devcontainer, kubernetes, apptainer, slurm, module, spark]
