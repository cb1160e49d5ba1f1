# Copy to .github/workflows/. It expects suite.toml, and a requirements.txt that includes torchtitan-lite.
name: Training tests
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]
permissions:
  contents: read

jobs:
  # Did the pull request alter training? The label changes-training says that it is meant to.
  against:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with: { fetch-depth: 0 }
      - { name: Install, run: pip install -r requirements.txt }
      - uses: actions/cache/restore@v4
        with: { path: against/_references, key: "old-side-${{ github.run_id }}", restore-keys: old-side- }
      - run: >-
          titan-test run against --suite suite.toml --against "origin/$GITHUB_BASE_REF"
          --accept "${{ contains(github.event.pull_request.labels.*.name, 'changes-training') && '*' || '' }}"
      - if: always()
        uses: actions/cache/save@v4
        with: { path: against/_references, key: "old-side-${{ github.run_id }}" }
      - if: always()
        uses: actions/upload-artifact@v5
        with: { name: against, path: against, overwrite: true, include-hidden-files: true }

  plan:
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
      - { name: Install, run: pip install -r requirements.txt }
      - id: plan
        run: |
          shards=$(titan-test list --suite suite.toml --github-matrix 3)
          echo "matrix=$shards" >> "$GITHUB_OUTPUT"

  shard:
    needs: plan
    runs-on: ubuntu-latest # For GPUs, pick a runner by size, such as: gpu-${{ matrix.ngpu }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v5
      - { name: Install, run: pip install -r requirements.txt }
      - run: titan-test run shards/${{ matrix.index }} --suite suite.toml --shard ${{ matrix.shard }} --ngpu ${{ matrix.ngpu }}
      - if: always()
        uses: actions/upload-artifact@v5
        with: { name: "shard-${{ matrix.index }}", path: shards, overwrite: true, include-hidden-files: true }

  merge:
    needs: [plan, shard]
    if: always() && needs.plan.result == 'success'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - { name: Install, run: pip install -r requirements.txt }
      - uses: actions/download-artifact@v6
        with: { pattern: "shard-*", path: shards, merge-multiple: true }
      - run: titan-test report shards/* --into outputs
      - if: always()
        uses: actions/upload-artifact@v5
        with: { name: report, path: outputs, overwrite: true, include-hidden-files: true }
