"""A stand-in for the model providers. It tells an agent what to do next, and keeps the true bill.

It imports nothing from the product and uses no price library, so that the two cannot share a mistake.
"""
