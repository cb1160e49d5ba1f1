# tests/examples/test_ci_recipes.py runs the steps of plan, shard and merge.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  pytest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
      - run: make test

  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
      - id: plan
        run: |
          matrix=$(titan-test list --ngpu 8 --github-matrix 3)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  shard:
    needs: plan
    name: shard ${{ matrix.shard }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
      - run: titan-test run "shards/$INDEX" --shard "$SHARD" --ngpu "$NGPU" --device cpu
        env:
          INDEX: ${{ matrix.index }}
          SHARD: ${{ matrix.shard }}
          NGPU: ${{ matrix.ngpu }}
      - if: always()
        uses: actions/upload-artifact@v5
        with:
          name: shard-${{ matrix.index }}
          path: shards
          overwrite: true
          include-hidden-files: true
          retention-days: 3

  merge:
    needs: [plan, shard]
    if: always() && needs.plan.result == 'success'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
      - uses: actions/download-artifact@v6
        with:
          pattern: shard-*
          path: shards
          merge-multiple: true
      - run: titan-test report shards/* --into outputs
      - if: always()
        uses: actions/upload-artifact@v5
        with:
          name: report
          path: outputs
          overwrite: true
          include-hidden-files: true
