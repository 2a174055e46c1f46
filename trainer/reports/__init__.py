"""What people read: the console, TensorBoard, profiles and comparisons."""
