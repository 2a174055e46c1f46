_target_: trainer.models.schedules.linear
final_fraction: 0.0
