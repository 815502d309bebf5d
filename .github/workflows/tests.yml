name: Tests

on:
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    name: ${{ matrix.part }}
    strategy:
      fail-fast: false
      matrix:
        part: [tests-and-lint, slow-tests]
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      # The script wants a new Debian machine, and starts an engine of its own.
      - run: docker run --rm --privileged --volume /var/lib/smokehouse-ci --volume /tmp --volume "$PWD:/src" debian:13 /src/.ci/run "$PART"
        env:
          PART: ${{ matrix.part }}
