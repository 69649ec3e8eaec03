# Adds to compose.yaml what uploaded code needs. docs/sandbox.md has the reasons.
x-uploads: &uploads
  environment: {PARITY_RUN_UPLOADS: "true"}

x-worker: &worker
  <<: *uploads
  security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]

services:
  api: *uploads
  worker: *worker
  gpu-worker: *worker
