"""What every part of the host may use. It imports none of them."""
