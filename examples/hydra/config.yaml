defaults:
  - storage@replay_buffer.storage: safe_memmap
  - _self_

steps: 2000

replay_buffer:
  _target_: torchrl.data.TensorDictReplayBuffer
  batch_size: 256
  storage:
    max_size: 1e6
    scratch_dir: ${hydra:runtime.output_dir}/replay
    disk_budget: 200GB
    preflight: warn
    frames:
      history: {n: 4, dim: -1}
