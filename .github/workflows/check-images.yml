# `imagebuild init --ci -f FILE` adds a matrix or its secrets. It reads this list:
#   matrix: matrix.yaml

name: Check images

on:
  pull_request:
  workflow_dispatch:

permissions: {}

concurrency:
  group: check-images-${{ github.ref }}
  cancel-in-progress: true

env:
  # What pip installs imagebuild from. A pull request from a fork gets only the quoted default.
  SOURCE: ${{ vars.IMAGEBUILD_SOURCE || '.' }}
  IMAGEBUILD_REPOSITORY: ghcr.io/${{ github.repository }} # unless the matrix names one

jobs:
  plan:
    name: Plan
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: read # to see what is published
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0 # a project's version may come from its Git tags
          filter: blob:none
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.13"
      - name: Install imagebuild
        run: pip install --quiet "${SOURCE:?Give SOURCE a default at the top of this workflow}"
      - name: Keep the logins of private indexes
        env:
          LOGINS: ${{ secrets.IMAGEBUILD_NETRC }}
        run: |
          [ -n "$LOGINS" ] || exit 0
          (umask 077 && printf '%s\n' "$LOGINS" > "$RUNNER_TEMP/netrc")
          echo "NETRC=$RUNNER_TEMP/netrc" >> "$GITHUB_ENV"
      - name: Log in
        env:
          GITHUB_TOKEN: ${{ github.token }}
          IMAGEBUILD_REGISTRY_USER: ${{ secrets.IMAGEBUILD_READER_USER }}
          IMAGEBUILD_REGISTRY_PASSWORD: ${{ secrets.IMAGEBUILD_READER_PASSWORD }}
        run: |
          imagebuild login "$RUNNER_TEMP/docker"
          echo "DOCKER_CONFIG=$RUNNER_TEMP/docker" >> "$GITHUB_ENV"
      - name: Check the committed files
        run: |
          imagebuild plan
          imagebuild lock --check
          imagebuild render --check
      - name: Group the images into jobs
        id: plan
        env:
          CHANGED: "yes"
          DISK: ${{ vars.IMAGEBUILD_DISK || '13g' }}
        run: |
          jobs=$(imagebuild plan --format github --disk "$DISK" ${CHANGED:+--changed})
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"

  build:
    name: Build ${{ matrix.name }}
    needs: plan
    if: fromJSON(needs.plan.outputs.jobs).include[0] # an empty matrix would be an error
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: read # for a private base image, and the results that published images keep
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.jobs) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0 # a project's version may come from its Git tags
          filter: blob:none
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.13"
      - name: Install imagebuild
        run: pip install --quiet "${SOURCE:?Give SOURCE a default at the top of this workflow}"
      - name: Keep the logins of private indexes
        env:
          LOGINS: ${{ secrets.IMAGEBUILD_NETRC }}
        run: |
          [ -n "$LOGINS" ] || exit 0
          (umask 077 && printf '%s\n' "$LOGINS" > "$RUNNER_TEMP/netrc")
          echo "NETRC=$RUNNER_TEMP/netrc" >> "$GITHUB_ENV"
      - name: Log in
        env:
          GITHUB_TOKEN: ${{ github.token }}
          IMAGEBUILD_REGISTRY_USER: ${{ secrets.IMAGEBUILD_READER_USER }}
          IMAGEBUILD_REGISTRY_PASSWORD: ${{ secrets.IMAGEBUILD_READER_PASSWORD }}
        run: |
          imagebuild login "$RUNNER_TEMP/docker"
          echo "DOCKER_CONFIG=$RUNNER_TEMP/docker" >> "$GITHUB_ENV"
      - name: Make room
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Build and verify
        env:
          IMAGES: ${{ matrix.images }}
          FREE: ${{ matrix.free && 'yes' || '' }}
          ENGINE: ${{ vars.IMAGEBUILD_ENGINE || matrix.engine }}
          # Ubuntu lets only root build with no engine. Where that is refused, Docker is used.
          AS_ROOT: ${{ runner.environment == 'github-hosted' && 'yes' || '' }}
        run: |
          xargs ${AS_ROOT:+sudo --preserve-env env "PATH=$PATH"} \
            imagebuild build --engine "$ENGINE" ${FREE:+--free} <<< "$IMAGES"
