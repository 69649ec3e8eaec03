# Added to compose.yaml, this lets users send code, which runs in the sandbox: see docs/service.md.
x-uploads: &uploads
  environment: {PARITY_RUN_UPLOADS: "true"}

services:
  api: *uploads
  worker: *uploads
  gpu-worker: *uploads
