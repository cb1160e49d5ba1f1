name: Install
description: Builds .venv and puts its commands on the PATH.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        cache: pip
    - shell: bash
      run: |
        make install
        echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
