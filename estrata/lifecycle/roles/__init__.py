"""What the chief, workers, parameter servers and evaluator each do."""
