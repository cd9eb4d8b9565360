"""`gpan retrain`: its policy, the champion/challenger comparison, and the promotion gate."""
