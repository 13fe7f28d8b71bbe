"""Runs jobs in other processes, so that a crash or a hang costs one job and not the rest."""

import multiprocessing
import time
import traceback


class Worker:
    """It keeps its process until a job has an error: after one, CUDA may refuse all else."""

    def __init__(self):
        self._process = None

    def results(self, function, arguments, seconds):
        """Yields what the generator `function` does, and last an `error` if it does not finish."""
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._pipe, other = context.Pipe()
            self._process = context.Process(target=_serve, args=[other], daemon=True)
            self._process.start()
            other.close()
        self._pipe.send((function, arguments))
        deadline, sound = time.monotonic() + seconds, True
        while True:
            try:
                if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
                    problem = f"stopped after {seconds:.0f} s"
                    break
                result = self._pipe.recv()
            except (EOFError, ConnectionError):
                self._process.join()
                problem = f"the process ended with code {self._process.exitcode}"
                break
            if result is None:
                if not sound:
                    self.close()
                return
            sound &= "error" not in result
            yield result
        self.close()
        yield {"error": problem}

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe):
    while True:
        function, arguments = pipe.recv()
        try:
            for result in function(*arguments):
                pipe.send(result)
        except Exception as failure:
            pipe.send({"error": str(failure), "traceback": traceback.format_exc()})
        pipe.send(None)
