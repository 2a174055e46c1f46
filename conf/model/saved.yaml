_target_: trainer.models.pretrained.saved
path: ???  # a .keras file or a run folder
