_target_: trainer.data.tables.table
path: ???  # CSV or Parquet
target: ???  # the column to predict
ignore: []  # columns to leave out
categorical: []  # columns to read as categories although they hold numbers
task: null  # classification or regression; follows from the target if null
decimal: null  # point or comma, where the file leaves it open
encoding: utf-8
validation_fraction: 0.2
