# A night's gate needs every smoke job, and GitHub keeps one in its queue for a day if its runner is
# offline. This ends such a night, and has the gate judge the results that there are.
name: Overdue nights

on:
  schedule:
    - cron: "17 6,12 * * *"
  workflow_dispatch:

permissions: {}

jobs:
  overdue:
    name: overdue
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: write # to cancel that night, and to start its gate
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/smokehouse
        with:
          source: ${{ vars.SMOKEHOUSE_SOURCE }}
      - run: smokehouse nightly overdue --minutes 180
        env:
          GITHUB_TOKEN: ${{ github.token }}
