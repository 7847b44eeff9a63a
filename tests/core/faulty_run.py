"""A compile and an evaluation in their own process, to be killed: faulty_run.py URL RUN_DIR [THREADS]."""

import sys

import dspy

from aupair_dspy import AuPair
from servers import KEY
from simulated import Quiz, questions

url, run_dir, threads = sys.argv[1:]
dspy.configure(lm=dspy.LM("hosted_vllm/tiny", api_base=url + "/v1", api_key=KEY, cache=False, timeout=1.5))
optimizer = AuPair(Quiz(), n=4, max_calls=600, run_dir=run_dir, num_threads=int(threads))
compiled = optimizer.compile(dspy.Predict("question -> answer"), trainset=questions(range(48)))
print(compiled.evaluate(questions(range(1000, 1008)), num_threads=int(threads)))
