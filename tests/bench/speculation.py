"""What `attnc run --speculate` gains on a prompt that the reply quotes from, and loses on another.

python -m tests.bench.speculation [--quant int4] [--tokens 128]
"""

import argparse
import tempfile
import time
from pathlib import Path

import attnc
from attnc.resources import SPECS

CODE = '''\
def merge(left, right):
    """Merge two sorted lists into one sorted list."""
    result = []
    while left and right:
        if left[0] <= right[0]:
            result.append(left.pop(0))
        else:
            result.append(right.pop(0))
    result.extend(left)
    result.extend(right)
    return result
'''
PROMPTS = {
    "quotes": f"Repeat this function exactly.\n\n```python\n{CODE}```",
    "does not quote": "Why is the sky blue?",
}


def timed(folder, prompt, tokens, speculate):
    """The reply, and the seconds from the prompt to its end."""
    chat = attnc.Chat(folder, speculate=speculate)
    start = time.perf_counter()
    reply = "".join(chat.send(prompt, max_tokens=tokens))
    return reply, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quant", default="none")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2, help="the fastest one counts")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {}
        for speculate in (False, True):
            options = {"quant": given.quant, "needs": ["speculation"] * speculate}
            out = Path(scratch, str(speculate))
            folders[speculate] = attnc.compile(SPECS / "smollm2.kv", out, **options).folder
        for name, prompt in PROMPTS.items():
            runs = {speculate: [] for speculate in folders}
            for _ in range(given.rounds):
                for speculate, folder in folders.items():
                    runs[speculate].append(timed(folder, prompt, given.tokens, speculate))
            plain, fast = (min(seconds for _, seconds in each) for each in runs.values())
            same = len({reply for each in runs.values() for reply, _ in each}) == 1
            print(
                f"a reply that {name}: {plain:.2f} s plain, {fast:.2f} s with speculation, "
                f"{plain / fast:.2f} times as fast, {'the same text' if same else 'OTHER TEXT'}"
            )


if __name__ == "__main__":
    main()
