"""The numbers that both engines' optimizers share."""

ADAM_EPSILON = 1e-8
MUON_MOMENTUM = 0.95
# Jordan et al.'s quintic, whose five iterations bring singular values close to 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
MUON_RMS_SCALE = 0.2
"""Times √(a matrix's longer side), it gives Muon's update the RMS of Adam's at the same lr."""
