"""Split conformal prediction: intervals and sets that hold the targets as often as asked."""
