# The keys that no group sets have their types and defaults in trainer/config/schema.py.
defaults:
  - schema
  - _self_
  - model: mlp
  - data: digits
  - optimizer: adam
  - schedule: constant
  - compile: auto
  - distribute: single
  # After the groups whose defaults they change, and before experiments and the command line.
  - optional defaults_for: ${model}
  - optional defaults_for@data: ${model}_${data}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
train:
  batch_size: 64

hydra:
  # trainer makes each run's folder itself.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${either:${run_dir},runs/${now:%Y%m%d-%H%M%S}-sweep-${unique:}}
    subdir: ${hydra.job.num}-${slug:${hydra.job.override_dirname}}
  callbacks:
    sweep:
      _target_: trainer.cli.sweep.Sweep
  job:
    chdir: false
  help:
    app_name: trainer
    template: |
      Train a Keras model as fast as this machine allows.

        trainer [overrides]               train; -m sweeps over comma-separated values
        trainer tune [overrides]          race the compile choices, without training
        trainer explain [overrides]       show what tracing, Grappler and XLA do to the step
        trainer compare PATH... [--json]  tabulate runs, or folders of runs
        trainer resume RUN [overrides]    continue a run
        trainer evaluate RUN [overrides]  score a trained model
        trainer predict RUN INPUT         write its predictions as CSV
        trainer export RUN                write it as a SavedModel or in another format
        trainer doctor [--full]           check devices, XLA and the profiler; --full trains under every plan

      Pick one of each group with group=option, or +experiment=option:

      $APP_CONFIG_GROUPS
      Set any key with key=value, and add one with +key=value:

      $CONFIG
      --cfg job prints the config and --config-dir DIR adds your own files; --hydra-help lists the other flags.
