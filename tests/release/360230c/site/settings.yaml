version: 1
repository: registry.example.com/ml
mirrors:
  registry: registry.example.com/hub
  apt: https://apt.example.com/debian
  system:
    http://packages.example.org/ubuntu: https://apt.example.com/ubuntu
  python: https://ci:${MIRROR_TOKEN}@wheels.example.com/simple
  conda: https://conda.example.com/forge
  vendors:
    pytorch-cu126: https://vendors.example.com/pytorch/cu126
  git:
    https://code.example.com/: https://git.example.com/code/
proxies:
  http: http://proxy.example.com:3128
  https: http://proxy.example.com:3129
  no_proxy: [localhost, .example.com]
ca: ca.pem
netrc: netrc
