"""Code repair: compile, save, load, and repair a given guess.

python examples/code_repair.py [MODEL]
"""

import sys

import dspy

from aupair_domains.code import CodeRepair
from aupair_domains.code.demo import demo
from aupair_dspy import AuPair, Portfolio
from aupair_dspy.local import LocalLM

dspy.configure(lm=dspy.LM(sys.argv[1]) if sys.argv[1:] else LocalLM(max_tokens=128))
_, _, train, test = demo()
program = dspy.Predict("problem -> code")

compiled = AuPair(CodeRepair(), n=4, max_calls=120).compile(program, trainset=train[::2])
print(compiled.summary, compiled.evaluate(test[::4]), sep="\n\n")
compiled.save("runs/code.json")

again = Portfolio(program, CodeRepair())
again.load("runs/code.json")
answer = again(
    problem="Write double(n), which returns twice n.",
    public_tests=["assert double(4) == 8"],
    guess="def double(n):\n    return n + 2",
)
print(f"\n{answer.code}\nPasses its tests: {answer.aupair.accepted}")
