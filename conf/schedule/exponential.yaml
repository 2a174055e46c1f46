_target_: trainer.models.schedules.exponential
final_fraction: 0.01
