# conf/defaults_for has what this changes in the other groups.
_target_: trainer.models.presets.preset
name: ???  # a KerasHub preset, hf://ORG/MODEL or a folder
lora_rank: null  # null trains every weight
lora_layers: null  # the names of the layers that LoRA adapts; by default, attention's query and value
