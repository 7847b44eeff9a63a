"""No domain class, only a DSPy metric. With no verifier, the attempts vote.

python examples/plain_metric.py [MODEL]
"""

import datetime
import sys

import dspy

from aupair_dspy import AuPair
from aupair_dspy.local import LocalLM

STYLES = ("%d %B %Y", "%B %d, %Y", "%A %d %b %Y")
days = [datetime.date(2020, 1, 1) + datetime.timedelta(days=53 * step) for step in range(36)]
examples = [
    dspy.Example(text=day.strftime(STYLES[place % 3]), date=day.isoformat()).with_inputs("text")
    for place, day in enumerate(days)
]

dspy.configure(lm=dspy.LM(sys.argv[1]) if sys.argv[1:] else LocalLM(max_tokens=16))
optimizer = AuPair(metric=lambda example, prediction: example.date == prediction.date, n=3, max_calls=150)
compiled = optimizer.compile(dspy.Predict("text -> date"), trainset=examples[:24])
print(compiled.summary, compiled.evaluate(examples[24:]), sep="\n\n")

answer = compiled(text="3 March 2021")
print(f"\n{answer.date}, with {answer.aupair.agreement:.0%} of the votes")
