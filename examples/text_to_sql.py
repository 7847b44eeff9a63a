"""Text-to-SQL: compile, then answer with rows, or abstain when the attempts disagree.

python examples/text_to_sql.py [MODEL]
"""

import sys

import dspy

from aupair_domains.sql.demo import demo
from aupair_dspy import AuPair
from aupair_dspy.local import LocalLM

dspy.configure(lm=dspy.LM(sys.argv[1]) if sys.argv[1:] else LocalLM(max_tokens=128))
# For your own data: TextToSQL("shop.db") and load_examples("questions.csv", inputs=["question"], labels=["sql"]).
program, domain, train, test = demo()

compiled = AuPair(domain, n=4, max_calls=120).compile(program, trainset=train[::2])
print(compiled.summary, compiled.evaluate(test[::5]), sep="\n\n")

answer = compiled(question="How many customers are there?")
outcome = answer.aupair
if outcome.agreement >= 0.5 and outcome.attempts[outcome.winner].verdict.score > 0:
    print(f"\n{answer.sql}\n{domain.rows(answer.sql)}")
else:
    print("\nThe attempts fail or disagree, so there is no answer.")
