"""Limits on input, well above real use. Anything past them is refused before work starts."""

MAX_CORPUS_BYTES = 2_000_000_000  # a trie stores positions in 31 bits
MAX_ROW_CHARACTERS = 200_000_000
MAX_VOCABULARY = 65_000  # tokens are uint16, with room for reserved ones
MAX_DEPTH = 250  # a trie stores depths in one byte
MAX_CONTEXT = 16_384
MAX_SYNTHETIC_TOKENS = 1_000_000_000
MAX_RUNS_PER_EXPERIMENT = 10_000
DEFAULT_TRY_SEEDS = 8
MAX_TRY_SEEDS = 100
MAX_TRIALS = 1_000
MAX_PRESET_BYTES = 1_000_000
MAX_BUNDLE_BYTES = 20_000_000_000  # unpacked
MAX_MANIFEST_BYTES = 100_000_000  # of a bundle's records, which is about 15,000 runs
MAX_NAME_CHARACTERS = 80
MAX_NOTE_CHARACTERS = 10_000
MAX_CURVES = 200
MAX_PLUGIN_BYTES = 100_000_000  # with the files that it imports and reads
