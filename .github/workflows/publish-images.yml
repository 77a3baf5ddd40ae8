# `imagebuild init --ci -f FILE` adds a matrix or its secrets. It reads this list:
#   matrix: matrix.yaml

name: Publish images

on:
  push:
    branches: [main]
    tags: ["v[0-9]*"]
  workflow_dispatch:
    inputs:
      refresh:
        description: Build every image and run every command again, for the latest system packages
        type: boolean

permissions: {}

concurrency:
  group: publish-images # one run at a time moves tags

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
          IMAGEBUILD_REGISTRY_USER: ${{ secrets.IMAGEBUILD_REGISTRY_USER }}
          IMAGEBUILD_REGISTRY_PASSWORD: ${{ secrets.IMAGEBUILD_REGISTRY_PASSWORD }}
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
          CHANGED: ${{ !inputs.refresh && 'yes' || '' }}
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
      packages: write # to upload the candidates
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
          IMAGEBUILD_REGISTRY_USER: ${{ secrets.IMAGEBUILD_REGISTRY_USER }}
          IMAGEBUILD_REGISTRY_PASSWORD: ${{ secrets.IMAGEBUILD_REGISTRY_PASSWORD }}
        run: |
          imagebuild login "$RUNNER_TEMP/docker"
          echo "DOCKER_CONFIG=$RUNNER_TEMP/docker" >> "$GITHUB_ENV"
      - name: Make room
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Build, verify and upload
        env:
          IMAGES: ${{ matrix.images }}
          FREE: ${{ matrix.free && 'yes' || '' }}
          REFRESH: ${{ inputs.refresh && 'yes' || '' }}
          ENGINE: ${{ vars.IMAGEBUILD_ENGINE || matrix.engine }}
          # Ubuntu lets only root build with no engine. Where that is refused, Docker is used.
          AS_ROOT: ${{ runner.environment == 'github-hosted' && 'yes' || '' }}
        run: |
          xargs ${AS_ROOT:+sudo --preserve-env env "PATH=$PATH"} \
            imagebuild build --engine "$ENGINE" --push --hold ${FREE:+--free} ${REFRESH:+--refresh} <<< "$IMAGES"

  gpu:
    name: Test ${{ matrix.name }} on a GPU
    needs: [plan, build]
    if: vars.IMAGEBUILD_GPU_RUNNER != ''
    runs-on: ${{ matrix.platform == 'linux/arm64' && vars.IMAGEBUILD_ARM_GPU_RUNNER || vars.IMAGEBUILD_GPU_RUNNER }}
    permissions:
      contents: read
      packages: write # to store the reports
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
          IMAGEBUILD_REGISTRY_USER: ${{ secrets.IMAGEBUILD_REGISTRY_USER }}
          IMAGEBUILD_REGISTRY_PASSWORD: ${{ secrets.IMAGEBUILD_REGISTRY_PASSWORD }}
        run: |
          imagebuild login "$RUNNER_TEMP/docker"
          echo "DOCKER_CONFIG=$RUNNER_TEMP/docker" >> "$GITHUB_ENV"
      - name: Run the GPU tier on the candidates
        env:
          IMAGES: ${{ matrix.images }}
        run: xargs imagebuild push --hold --require-gpu <<< "$IMAGES"

  tag:
    name: Tag and sign
    needs: [plan, build, gpu]
    # Also when nothing was built: a release needs only tags.
    if: ${{ !failure() && !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write # to move the tags and store the signatures
      id-token: write # to sign without a key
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
          IMAGEBUILD_REGISTRY_USER: ${{ secrets.IMAGEBUILD_REGISTRY_USER }}
          IMAGEBUILD_REGISTRY_PASSWORD: ${{ secrets.IMAGEBUILD_REGISTRY_PASSWORD }}
        run: |
          imagebuild login "$RUNNER_TEMP/docker"
          echo "DOCKER_CONFIG=$RUNNER_TEMP/docker" >> "$GITHUB_ENV"
      - uses: sigstore/cosign-installer@faadad0cce49287aee09b3a48701e75088a2c6ad # v4.0.0
      - name: Move the tags
        env:
          RELEASE: ${{ github.ref_type == 'tag' && github.ref_name || 'none' }}
          GPU: ${{ vars.IMAGEBUILD_GPU_RUNNER }}
        run: |
          imagebuild push --release "${RELEASE##*/}" ${GPU:+--require-gpu} --json > "$RUNNER_TEMP/pushed.json"
      - name: Sign what is not signed yet
        shell: bash
        run: |
          jq -r '[.images[] | .reference, .index // empty] | unique[]' "$RUNNER_TEMP/pushed.json" | while read -r image; do
            cosign verify "$image" --certificate-identity "$GITHUB_SERVER_URL/$GITHUB_WORKFLOW_REF" \
              --certificate-oidc-issuer https://token.actions.githubusercontent.com &> /dev/null ||
              cosign sign --yes "$image"
          done
      - name: Write the catalogue
        run: imagebuild catalog --output "$RUNNER_TEMP/catalog"
      - uses: actions/upload-pages-artifact@7b1f4a764d45c48632c6b24a0339c27f5614fb0b # v4.0.0
        with:
          path: ${{ runner.temp }}/catalog

  pages:
    name: Publish the catalogue
    needs: tag
    if: ${{ !cancelled() && needs.tag.result == 'success' }}
    runs-on: ubuntu-24.04
    permissions:
      pages: write # to deploy
      id-token: write # to prove where the deployment comes from
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@d6db90164ac5ed86f2b6aed7e0febac5b3c0c03e # v4.0.5
