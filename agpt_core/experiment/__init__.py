"""The config schema, presets, sweeps, the stage pipeline and the artifact cache."""
