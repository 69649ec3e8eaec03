# graphcore/poptorch: its two overlapped IO tests. They compare no values, so have no tolerance.
- &inputs
  name: poptorch overlapped inputs
  model: overlapped-io
  config: &sizes
    width: 64
    pairs: 20
    gradient_accumulation: 10
    device_iterations: 20
    output_mode: all
    input_overlap: accumulation
    output_overlap: none
  inputs: {batch: 1}
  candidate: overlapped

- <<: *inputs
  name: poptorch overlapped outputs
  config: {<<: *sizes, input_overlap: none, output_overlap: accumulation}
