# Every check, and every test but the lab's, which needs Debian 12 and root.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # some tests run earlier releases, which they take from the history
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # scripts/test fetches helm, kube-apiserver and the linters with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # It also downloads promtool's package, for which apt's lists have to be current.
      - run: sudo apt-get update
      - run: scripts/test
