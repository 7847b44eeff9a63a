"""A scripted model for the SQL demo's questions. It garbles a query unless an example of a like shape is shown."""

import random
import re
import threading
from collections import Counter

import dspy
from dspy.lm15 import Message, Response, Usage

from aupair_domains.sql.demo import demo
from aupair_dspy import AuPair, Recipe

SLIPS = [
    (" JOIN ", " CROSS JOIN products AS extra JOIN "),
    (" GROUP BY ", " ORDER BY "),
    (" WHERE ", " WHERE NOT "),
    (" DESC", " ASC"),
    ("DISTINCT ", ""),
    (" FROM ", " FROM shop_"),
]


def shape(sql):
    return next(slip for slip in SLIPS if slip[0] in sql)


class Clerk:
    def __init__(self, examples):
        self.queries = {example.question: example.sql for example in examples}
        self.asked, self.lock = Counter(), threading.Lock()

    def complete(self, request):
        prompt = tuple(message.text for message in request.messages if message.role == "user")
        with self.lock:
            self.asked[prompt] += 1
            draw = random.Random(repr((prompt, self.asked[prompt])))
        *shown, sql = [self.queries[re.search(r"<question>\s*(.*?)\s*</question>", text, re.S)[1]] for text in prompt]
        easy = random.Random(sql).random() < 0.3
        helped = bool(shown) and shape(draw.choice(shown)) == shape(sql)
        if draw.random() > (0.9 if easy else 0.8 if helped else 0.03):
            sql = sql.replace(*draw.choice([shape(sql), SLIPS[-1], SLIPS[-1]]), 1)
        usage = Usage(input_tokens=sum(map(len, prompt)) // 4, output_tokens=len(sql) // 4)
        return Response(None, "clerk", Message.assistant(f"<sql>{sql}</sql>"), "stop", usage)


def shop_run(folder, *, n=4, max_calls=600):
    program, domain, train, test = demo()
    recipe = Recipe(progress=False, prices={"scripted/clerk": (1.0, 5.0)})
    with dspy.context(lm=dspy.LM("scripted/clerk", engine=Clerk(train + test), cache=False)):
        optimizer = AuPair(domain, n=n, max_calls=max_calls, run_dir=folder, recipe=recipe, num_threads=2)
        compiled = optimizer.compile(program, trainset=train)
        return compiled, compiled.evaluate(test, num_threads=2)
