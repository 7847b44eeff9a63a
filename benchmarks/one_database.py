"""The default recipe on one Spider database with the embedded model. It resumes if it is run again.

python benchmarks/one_database.py SPIDER_FOLDER [DATABASE]

Spider has paraphrases that share a query. They stay on one side of the split.
"""

import random
import sys

import dspy

from aupair_domains.sql import TextToSQL, load_spider
from aupair_dspy import AuPair
from aupair_dspy.local import LocalLM

folder, name = sys.argv[1], sys.argv[2] if sys.argv[2:] else "flight_1"
examples = load_spider(folder, split="train", databases=[name])
queries = sorted({example.sql for example in examples})
held_out = set(random.Random(0).sample(queries, len(queries) * 2 // 5))

dspy.configure(lm=LocalLM(max_tokens=96, cache=False))
optimizer = AuPair(TextToSQL(), n=3, max_calls=170, run_dir=f"runs/{name}")
compiled = optimizer.compile(
    dspy.Predict("question, schema -> sql"), trainset=[example for example in examples if example.sql not in held_out]
)
print(compiled.summary, compiled.evaluate([example for example in examples if example.sql in held_out]), sep="\n\n")
