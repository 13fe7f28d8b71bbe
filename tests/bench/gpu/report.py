"""The results so far: one JSON file that is always whole, and a line for each on the terminal."""

import json
import threading
import time


class Report:
    def __init__(self, file, machine):
        self._file, self._turn, self.started = file, threading.Lock(), time.monotonic()
        self.data = {
            "machine": machine,
            "finished": False,
            "parity": [],
            "times": [],
            "kernels": [],
        }
        self._save()

    def add(self, part, result):
        with self._turn:
            self.data[part].append(result | {"at": round(time.monotonic() - self.started, 1)})
            self._save()
            print(f"{part}: {_line(part, result)}", flush=True)

    def finish(self):
        """Gives the number of results that are wrong, failed or were left out."""
        self.data["finished"] = True
        self._save()
        results = (result for part in ("parity", "times", "kernels") for result in self.data[part])
        return sum("error" in result or result.get("passed") is False for result in results)

    def _save(self):
        # JSON has no NaN or infinity, which a wrong kernel is apt to give.
        finite = json.loads(json.dumps(self.data), parse_constant=str)
        staged = self._file.with_name(f"{self._file.name}.part")
        staged.write_text(json.dumps(finite, indent=1), encoding="utf-8")
        staged.replace(self._file)


def _line(part, result):
    named = ("case", "dtype", "model", "build", "length", "group", "phase")
    title = ", ".join(str(result[key]) for key in named if key in result)
    if "error" in result:
        return f"{title}: ERROR {' '.join(result['error'].split())[:300]}"
    if part == "parity":
        figures = f"{result['off_by']:.2g} of {result['tolerance']:.2g}"
        return f"{title}: {'ok' if result['passed'] else 'WRONG'}, {figures}"
    if part == "times":
        return f"{title}: prefill {result['prefill_ms']:.1f} ms, token {result['token_ms']:.2f} ms"
    ran, predicted = " and ".join(result["ran"]) or "not in the log", result["predicted"]
    mark = "" if ran == predicted or not result["ran"] else " (DIFFERS)"
    return f"{title}: predicted {predicted}, ran {ran}{mark}"
