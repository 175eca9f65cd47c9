"""The families with a formula of their own, a file each."""
