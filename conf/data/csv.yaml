_target_: trainer.data.tables.table
path: ???  # CSV or Parquet
target: ???  # the column to predict
ignore: []  # columns to leave out
categorical: []  # columns to read as categories, whatever they hold
task: null  # classification or regression; follows from the target if null
drop_unlabelled: false  # leave out the rows without a target
balance_classes: false  # weight rare classes up, so that each counts alike in the loss
missing: null  # what stands for a missing value, such as [NA,-999]; the usual words if null
header: null  # false if the first line has no names
decimal: null  # point or comma, where the file leaves it open
day_first: null  # whether 01/02/2026 is in February, where the file leaves it open
match_case: null  # whether a and A differ
encoding: utf-8
validation_fraction: 0.2
