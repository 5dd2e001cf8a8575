"""What stepring costs, as ratios to yardsticks. Run them with `make bench`."""
