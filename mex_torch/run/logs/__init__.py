"""What a run reports: its CSV files, TensorBoard, the terminal and its summary."""
