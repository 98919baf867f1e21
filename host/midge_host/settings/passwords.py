"""Makes the password hashes that a node checks."""

import hashlib
import secrets

# What a Pico works through in a second or so. A bridge can afford a hundred times as many.
ROUNDS = 1000


def hash_password(password: str, rounds: int = ROUNDS) -> str:
    salt = secrets.token_bytes(16)
    key = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, rounds)
    return f"pbkdf2-sha256:{rounds}:{salt.hex()}:{key.hex()}"
