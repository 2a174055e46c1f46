"""The constants of Philox-4x32-10 (Salmon et al., 2011), the generator behind TensorFlow's random numbers."""

ROUNDS, MULTIPLIERS, KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
