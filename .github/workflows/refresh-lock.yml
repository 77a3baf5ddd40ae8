# `imagebuild init --ci -f FILE` adds a matrix or its secrets. It reads this list:
#   matrix: matrix.yaml

name: Refresh the lock

on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: refresh-lock

env:
  # What pip installs imagebuild from. A pull request from a fork gets only the quoted default.
  SOURCE: ${{ vars.IMAGEBUILD_SOURCE || '.' }}
  IMAGEBUILD_REPOSITORY: ghcr.io/${{ github.repository }} # unless the matrix names one

jobs:
  refresh:
    name: Open a pull request
    runs-on: ubuntu-24.04
    permissions:
      contents: write # to push the branch
      pull-requests: write # to open the pull request
      actions: write # to start its checks, which this token's own events do not
      packages: read # for a private base image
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
      - name: Lock the latest packages and base
        run: |
          cp matrix.lock "$RUNNER_TEMP/old.lock"
          imagebuild lock --upgrade --refresh-base
          imagebuild render
          imagebuild diff "$RUNNER_TEMP/old.lock" --format markdown > "$RUNNER_TEMP/changes.md"
      - name: Propose the changes
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: refresh-lock
        run: |
          [ -n "$(git status --porcelain)" ] || exit 0
          gh auth setup-git
          git add --all
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit -m 'Refresh the lock'
          git push --force origin "HEAD:refs/heads/$BRANCH"
          if [ -n "$(gh pr list --head "$BRANCH" --json number --jq '.[]')" ]; then
            gh pr edit "$BRANCH" --body-file "$RUNNER_TEMP/changes.md"
          else
            gh pr create --head "$BRANCH" --title 'Refresh the lock' --body-file "$RUNNER_TEMP/changes.md"
          fi
          gh workflow run check-images.yml --ref "$BRANCH"
