# Copy into .gitlab-ci.yml, and fill in PARITY_SOURCE.
parity:
  image: python:3.12
  interruptible: true
  timeout: 30m
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  variables:
    # The git URL of your copy of parity, and a commit of it. The name on PyPI is not this project.
    PARITY_SOURCE: git+https://git.example.com/OWNER/parity.git@COMMIT
  before_script:
    - pip install torch --index-url https://download.pytorch.org/whl/cpu
    - pip install "$PARITY_SOURCE"
  script:
    # To use a service's workers instead, write `parity submit` here, and set PARITY_SERVER
    # and a masked PARITY_TOKEN among the project's CI/CD variables.
    - parity run parity.yaml --junit parity-results/junit.xml --markdown parity-results/summary.md --html parity-results/report.html
  artifacts:
    when: always
    paths:
      - parity-results/
    reports:
      junit: parity-results/junit.xml
