name: Refresh the compatibility data

on:
  schedule:
    - cron: "41 2 * * 6"
  workflow_dispatch:

permissions: {}

concurrency:
  group: refresh-data

jobs:
  refresh:
    name: Read the indexes, sweep every release line, and open a pull request
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: write # to push the branch
      pull-requests: write # to open the pull request
      actions: write # to start its checks, which this token's own events do not
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Make room for an image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Read the indexes
        run: |
          scripts/setup
          .venv/bin/python scripts/read_nvidia.py
          .venv/bin/python scripts/read_frameworks.py
          .venv/bin/python scripts/read_debian.py
          .venv/bin/imagebuild render
      - name: Sweep every release line # a dependency's new release can break one that passed
        continue-on-error: true # a failure is a result too, and belongs in the pull request
        timeout-minutes: 300
        shell: bash
        run: .venv/bin/python scripts/sweep.py --again | tee "$RUNNER_TEMP/sweep.txt"
      - name: Propose the changes
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: refresh-data
        run: |
          [ -n "$(git status --porcelain)" ] || exit 0
          gh auth setup-git
          git add --all
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit -m 'Refresh the compatibility data'
          git push --force origin "HEAD:refs/heads/$BRANCH"
          body="New releases on the indexes, and the sweep's results:
          $(sed 's/^/- /' "$RUNNER_TEMP/sweep.txt")"
          if [ -n "$(gh pr list --head "$BRANCH" --json number --jq '.[]')" ]; then
            gh pr edit "$BRANCH" --body "$body"
          else
            gh pr create --head "$BRANCH" --title 'Refresh the compatibility data' --body "$body"
          fi
          gh workflow run ci.yml --ref "$BRANCH"
