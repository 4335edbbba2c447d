"""Runs a script's models on two cards, and names the last that it used: python launcher.py SCRIPT [ARGUMENT ...]"""

import runpy
import sys

from support.cuda import double

if state := double.install():
    state.cards = 2
double.use_for_all_models()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print(f"card {state.cards_used.bit_length() - 1}" if state else "a real card")
