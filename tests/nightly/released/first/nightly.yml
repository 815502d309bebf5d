# Builds each stack once, proves each cell by digest, and releases what the evidence allows.
# The jobs come from matrix.yaml. Of it, only a job's number reaches a shell, and by a variable.
name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions: {}

env:
  PIP_FIND_LINKS: ${{ vars.PIP_FIND_LINKS }} # for wheels that are not on the default index

jobs:
  plan:
    name: plan
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      build: ${{ steps.plan.outputs.build }}
      smoke: ${{ steps.plan.outputs.smoke }}
      canary: ${{ steps.plan.outputs.canary }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/smokehouse
        with:
          source: ${{ vars.SMOKEHOUSE_SOURCE }}
      - id: plan
        run: smokehouse nightly plan

  build:
    name: build ${{ matrix.job.title }}
    needs: plan
    runs-on: ubuntu-latest
    timeout-minutes: 240
    permissions:
      contents: read
      packages: write # to push, if the registry is GitHub's
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.build) }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/smokehouse
        with:
          source: ${{ vars.SMOKEHOUSE_SOURCE }}
      - run: smokehouse nightly login
        env:
          REGISTRY_USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
          GITHUB_TOKEN: ${{ github.token }}
      - run: smokehouse nightly prepare
      - run: smokehouse nightly build --job "$JOB"
        env:
          JOB: ${{ matrix.job.number }}
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        if: ${{ !cancelled() }}
        with:
          name: results-build-${{ matrix.job.number }}-${{ github.run_attempt }}
          path: results/

  smoke:
    name: smoke ${{ matrix.job.number }}, ${{ matrix.job.title }}
    needs: [plan, build]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ${{ matrix.job.runner }}
    timeout-minutes: 180
    permissions:
      contents: read
      packages: read # to pull, if the registry is GitHub's
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.smoke) }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/smokehouse
        with:
          source: ${{ vars.SMOKEHOUSE_SOURCE }}
      - run: smokehouse nightly login
        env:
          REGISTRY_USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
          GITHUB_TOKEN: ${{ github.token }}
      - run: smokehouse nightly prepare
      - uses: actions/download-artifact@634f93cb2916e3fdff6788551b99b062d0335ce0 # v5.0.0
        with:
          pattern: results-build-*
          merge-multiple: true
          path: results/
      - run: smokehouse nightly smoke --job "$JOB"
        env:
          JOB: ${{ matrix.job.number }}
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        if: ${{ !cancelled() }}
        with:
          name: results-smoke-${{ matrix.job.number }}-${{ github.run_attempt }}
          path: |
            results/
            !results/*/build-*.json

  # It does not need `smoke`, whose runners may be offline. It waits for them until a deadline.
  gate:
    name: gate
    needs: [plan, build]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 240
    concurrency: smokehouse-gate
    permissions:
      actions: read # to see whether the smoke jobs have ended
      contents: read
      packages: write # to move tags, if the registry is GitHub's
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/smokehouse
        with:
          source: ${{ vars.SMOKEHOUSE_SOURCE }}
      - run: smokehouse nightly wait --minutes 180
        env:
          GITHUB_TOKEN: ${{ github.token }}
      - run: smokehouse nightly login
        env:
          REGISTRY_USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
          GITHUB_TOKEN: ${{ github.token }}
      - uses: actions/download-artifact@634f93cb2916e3fdff6788551b99b062d0335ce0 # v5.0.0
        with:
          pattern: results-*
          merge-multiple: true
          path: results/
      - uses: actions/cache/restore@0057852bfaa89a56745cba8c7296529d2fc39830 # v4.3.0
        with:
          key: smokehouse-failures-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: smokehouse-failures-
          path: carried/
      - run: smokehouse nightly carry
      - uses: actions/cache/save@0057852bfaa89a56745cba8c7296529d2fc39830 # v4.3.0
        with:
          key: smokehouse-failures-${{ github.run_id }}-${{ github.run_attempt }}
          path: carried/
      - name: Release from the default branch
        if: ${{ github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch }}
        run: smokehouse release
      - run: smokehouse report --html report/index.html --junit report/junit.xml
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        if: ${{ !cancelled() }}
        with:
          name: report-${{ github.run_attempt }}
          path: report/

  canary:
    name: canary ${{ matrix.job.title }}
    needs: plan
    runs-on: ubuntu-latest
    timeout-minutes: 240
    continue-on-error: true # A forecast is no fault of what was released.
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.canary) }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: ./.github/actions/smokehouse
        with:
          source: ${{ vars.SMOKEHOUSE_SOURCE }}
      - run: smokehouse nightly prepare
      - run: smokehouse nightly canary --job "$JOB"
        env:
          JOB: ${{ matrix.job.number }}
