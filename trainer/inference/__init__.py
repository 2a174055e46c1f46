"""Using a finished run's model: scoring, predicting and exporting."""
