"""Finds out why a guest cannot be reached.

`subjects` says whom a request means, and `facts` reads what should be. `walk` is a pure function.
Run with no answers, it says what to ask each host. `questions` carries that there and back, and a
second run gives the steps.
"""
