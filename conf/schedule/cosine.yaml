_target_: trainer.models.schedules.cosine
warmup_fraction: 0.0
final_fraction: 0.0  # of the learning rate, at the last update
