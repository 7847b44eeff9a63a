"""Scripted models to make real run folders with."""

import itertools
import random
import re
import threading
from collections import Counter
from html.parser import HTMLParser

import dspy
from dspy.lm15 import Message, Response, Usage

from aupair_domains.sql.demo import demo
from aupair_dspy import AuPair, Domain, Recipe, Verdict

SLIPS = [
    (" JOIN ", " CROSS JOIN products AS extra JOIN "),
    (" GROUP BY ", " ORDER BY "),
    (" WHERE ", " WHERE NOT "),
    (" DESC", " ASC"),
    ("DISTINCT ", ""),
    (" FROM ", " FROM shop_"),
]
SKILLS = 3


def prompts(request):
    return tuple(message.text for message in request.messages if message.role == "user")


def reply(text, read):
    return Response(None, "scripted", Message.assistant(text), "stop", Usage(input_tokens=read, output_tokens=10))


class Clerk:
    """Answers the SQL demo's questions, and mostly garbles a query unless an example of its shape is shown."""

    def __init__(self, examples):
        self.queries = {example.question: example.sql for example in examples}
        self.asked, self.lock = Counter(), threading.Lock()

    def complete(self, request):
        prompt = prompts(request)
        with self.lock:
            self.asked[prompt] += 1
            draw = random.Random(repr((prompt, self.asked[prompt])))
        *shown, sql = [self.queries[re.search(r"<question>\s*(.*?)\s*</question>", text, re.S)[1]] for text in prompt]
        easy = random.Random(sql).random() < 0.3
        helped = bool(shown) and self.shape(draw.choice(shown)) == self.shape(sql)
        if draw.random() > (0.9 if easy else 0.8 if helped else 0.03):
            sql = sql.replace(*draw.choice([self.shape(sql), SLIPS[-1], SLIPS[-1]]), 1)
        return reply(f"<sql>{sql}</sql>", sum(map(len, prompt)) // 4)

    @staticmethod
    def shape(sql):
        return next(slip for slip in SLIPS if slip[0] in sql)


def shop_run(folder, *, n=4, max_calls=500):
    program, domain, train, test = demo()
    recipe = Recipe(progress=False, prices={"scripted/clerk": (1.0, 5.0)})
    with dspy.context(lm=dspy.LM("scripted/clerk", engine=Clerk(train + test), cache=False)):
        optimizer = AuPair(domain, n=n, max_calls=max_calls, run_dir=folder, recipe=recipe, num_threads=2)
        compiled = optimizer.compile(program, trainset=train)
        return compiled, compiled.evaluate(test, num_threads=2)


class Pupil:
    """Gets a problem right if the last example needs the same skill, and never one whose number ends in 9."""

    def __init__(self, *, before_call=lambda count: None, learns=True):
        self.calls, self.before_call, self.learns = itertools.count(1), before_call, learns

    def complete(self, request):
        self.before_call(next(self.calls))
        *shown, asked = [int(re.search(r"#(\d+)", text)[1]) for text in prompts(request)]
        right = self.learns and shown and shown[-1] % SKILLS == asked % SKILLS and asked % 10 != 9
        return reply(f"<answer>it is {'right' if right else 'wrong'}</answer>", 20 * (1 + len(shown)))


class Lessons(Domain):
    """Appends `noise` to every answer and every piece of feedback, and gives `credit` to wrong answers."""

    outputs = ("answer",)

    def __init__(self, noise="", credit=0.0):
        self.noise, self.credit = noise, credit

    def extract(self, prediction):
        return {"answer": prediction.answer.removesuffix(self.noise) + self.noise}

    def score(self, example, prediction):
        return Verdict(1.0 if "is right" in prediction.answer else self.credit, f"scorer's words{self.noise}")

    def verify(self, inputs, prediction):
        right = "is right" in prediction.answer
        return Verdict(float(right), f"verifier's words{self.noise}", accepted=right)


def lessons(start, stop, noise=""):
    return [
        dspy.Example(question=f"#{number}{noise}", answer="it is right").with_inputs("question")
        for number in range(start, stop)
    ]


def model(name="scripted/pupil", **habits):
    return dspy.context(lm=dspy.LM(name, engine=Pupil(**habits), cache=False))


def compile_lessons(folder, *, domain=None, noise="", method="auto", teacher=None, pairs=None, **options):
    recipe = Recipe(method=method, progress=False, prices={"scripted/pupil": (10.0, 20.0)})
    options = {"n": 3, "max_calls": 400, "num_threads": 1} | options
    optimizer = AuPair(domain or Lessons(noise), run_dir=folder, recipe=recipe, **options)
    program = dspy.Predict("question -> answer")
    return optimizer.compile(program, trainset=lessons(0, 30, noise), teacher=teacher, pairs=pairs)


class Page(HTMLParser):
    """The text of each element, by tag, id and class, and every tag with its attributes."""

    def __init__(self, html):
        super().__init__()
        self.tags, self._open, self._texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.tags.append((tag, found))
        if tag not in ("meta", "link"):
            self._open.append(({tag, f"#{found.get('id')}", *(f".{c}" for c in found.get("class", "").split())}, []))
            self._texts.append(self._open[-1])

    def handle_endtag(self, tag):
        assert tag in self._open.pop()[0]

    def handle_data(self, data):
        for _, parts in self._open:
            parts.append(data)

    def all(self, name):
        return [" ".join("".join(parts).split()) for names, parts in self._texts if name in names]

    def __getitem__(self, name):
        return self.all(name)[0]
