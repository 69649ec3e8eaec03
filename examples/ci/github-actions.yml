# Copy to .github/workflows/parity.yml, and fill in PARITY_SOURCE.
name: parity

on:
  push:
    branches: [main]
  pull_request:
  merge_group:

permissions:
  contents: read

concurrency:
  group: parity-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # The git URL of your copy of parity, and a commit of it. The name on PyPI is not this project.
  PARITY_SOURCE: git+https://git.example.com/OWNER/parity.git@COMMIT

jobs:
  parity:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # For `parity submit`, which sends the commits' order to the service's history.
          fetch-depth: 100
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install parity
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$PARITY_SOURCE"
      # The result appears in the run's summary. To use a service's workers instead, write
      # `parity submit` here, with PARITY_SERVER and PARITY_TOKEN in the step's env.
      - name: Compare
        run: parity run parity.yaml --junit parity-results/junit.xml --markdown parity-results/summary.md --html parity-results/report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: parity
          path: parity-results/
