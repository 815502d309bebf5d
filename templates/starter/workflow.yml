name: Smokehouse

on:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Smokehouse
        env:
          # A repository variable: the git URL or the wheel that you installed Smokehouse from.
          SOURCE: ${{ vars.SMOKEHOUSE_SOURCE }}
        run: pipx install "${SOURCE:?Set the repository variable SMOKEHOUSE_SOURCE.}"
      - name: The locks and Dockerfiles match the matrix
        run: smokehouse render --check
      - name: Every cell audits clear
        run: smokehouse audit
