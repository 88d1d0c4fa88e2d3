"""Selection of the fastest way to run a loop that gives the same numbers as plain Python."""

import copy
from collections import OrderedDict
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from trialwise.compiled import tape
from trialwise.core.parameters import default_prior
from trialwise.core.subject import Subject
from trialwise.core.variants import Variant
from trialwise.loop_models.compilation import make_read_only
from trialwise.loop_models.loop_program import CompilationError, LoopProgram
from trialwise.loop_models.tracing.traced_values import TracingError
from trialwise.loop_models.tracing.tracer import trace_subject
from trialwise.loop_models.trial_automaton import TrialAutomaton
from trialwise.loop_models.verification import find_disagreement
from trialwise.simulation.choice_simulation import Alternatives
from trialwise.util.arrays import Array
from trialwise.util.code_digest import compute_code_digest
from trialwise.util.hashing import compute_digest
from trialwise.util.logger import log

_MAX_CACHED_OPERATIONS = 5_000_000  # 36 bytes each.
_MAX_AUTOMATA = 64
_PRIOR_DRAW_COUNT = 16
_PRIOR_TRIAL_BUDGET = 4000  # The first subject is verified on this many trials in all, or on two draws.
_CHECKED_VECTOR_COUNT = 500  # Predictions at further vectors are compared with Python at intervals.
_CHECK_INTERVAL = 10
_VETTED_CHECK_INTERVAL = 50
_subject_tapes: OrderedDict[str, tape.Tape] = OrderedDict()
_runners: dict[str, LoopRunner] = {}


class Path(Enum):
    """The ways to run a loop, fastest first. Each value describes its use."""

    TRIAL_TAPES = "is recorded once for all subjects"
    SUBJECT_TAPE = "is recorded for each subject"
    NUMBA = "runs on one parameter vector at a time"
    PYTHON = "runs as plain Python"


class Evaluator(NamedTuple):
    """A path, prepared for one subject. The last field of a tape path is the tape, and of `NUMBA` the dispatcher."""

    path: Path
    program: LoopProgram
    subject: Subject
    output_count: int
    executable: Any = None

    @property
    def has_tape(self) -> bool:
        return isinstance(self.executable, tape.Tape)

    def compute_outputs(self, batch: Array) -> Array:
        """Return the first `output_count` outputs of a float64 `batch`, by output, trial and vector."""
        if not self.has_tape:
            return self.evaluate_vectors(batch, self.executable)[: self.output_count]
        outputs, _, needs_python = self.executable.replay(batch, (self.output_count, self.subject.n_trials))
        if needs_python.any():
            outputs[..., needs_python > 0] = self.evaluate_vectors(batch[:, needs_python > 0])[: self.output_count]
        return outputs

    def evaluate_vectors(self, batch: Array, dispatcher: Any = None) -> Array:
        trials = make_read_only(self.subject.trials)
        return self.program.evaluate_vectors(trials, self.subject.n_trials, batch, dispatcher)


class LoopRunner:
    """Runs a `LoopProgram`. The variants of a family share a runner, as do the jobs of one worker process.

    A path that fails, or disagrees with Python, is rejected for all subjects.
    """

    def __init__(self, key: str, program: LoopProgram, in_logs: bool, rejected: set[Path]) -> None:
        self.key = key
        self.program = program
        self.in_logs = in_logs
        self.rejected = rejected
        self._automata: dict[tuple[Any, ...], TrialAutomaton] = {}
        self._dispatchers: dict[tuple[Any, ...], Any] = {}
        self._verified_variants: dict[tuple[Path, int], set[Variant]] = {}
        self._verified_subjects: set[str] = set()
        self._seen_vectors: set[tuple[Any, ...]] = set()
        self._predicted_vectors: set[tuple[str, bytes]] = set()
        self._level_runners: dict[str, LoopRunner] = {}

    @classmethod
    def get_cached(cls, function: Any, in_logs: bool, *arguments: Any) -> LoopRunner:
        source_digest = compute_code_digest(function)
        key = compute_digest(source_digest, in_logs, *arguments)
        if key not in _runners or _runners[key].program.function is not function:
            program = LoopProgram(function, source_digest, *arguments)
            _runners[key] = cls(key, program, in_logs, set() if program.trial_codes else {Path.TRIAL_TAPES})
        return _runners[key]

    def with_levels(self, rows: list[int], level_count: int, row_count: int) -> LoopRunner:
        """Return the runner of `LoopProgram.with_levels`."""
        key = compute_digest(self.key, rows, level_count)
        if key not in self._level_runners:
            program = self.program.with_levels(rows, level_count, row_count)
            self._level_runners[key] = LoopRunner(key, program, self.in_logs, set(self.rejected))
        return self._level_runners[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_runner, (self.key, self.program, self.in_logs, self.rejected)

    def select_evaluator(self, subject: Subject, use: int, variant: Variant, compiles: bool) -> Evaluator:
        """Return the fastest evaluator of the observations of `subject` that agrees with Python on prior draws.

        Many draws are compared on a family's first subject, two for each further variant, and one on each later subject
        that runs code not yet compared.
        """
        paths = [path for path in Path if compiles or path is not Path.NUMBA]
        while True:
            segment_count = self._count_segments()
            evaluator = self._prepare_evaluator(subject, use, subject.scored, paths)
            is_new = self._count_segments() > segment_count
            if evaluator.path in (Path.SUBJECT_TAPE, Path.NUMBA):
                digest = compute_digest(evaluator.path.name, use, subject.scored, *subject.trials)
                is_new = digest not in self._verified_subjects
                self._verified_subjects.add(digest)
            draw_count = int(is_new)
            if (evaluator.path, use) not in self._verified_variants:
                draw_count = min(max(_PRIOR_TRIAL_BUDGET // max(subject.n_trials, 1), 2), _PRIOR_DRAW_COUNT)
            elif variant not in self._verified_variants[evaluator.path, use]:
                draw_count = 2
            if not draw_count or evaluator.path is Path.PYTHON:
                return evaluator
            rng = np.random.default_rng([subject.n_trials, *subject.id.encode()])
            # Stratified draws reach both tails of every parameter.
            z = rng.permuted(np.tile(np.linspace(-2, 2, max(draw_count, 9)), (len(variant.free), 1)), axis=1)
            if self.verify_outputs(evaluator, variant.expand(default_prior(variant.free)(z.T[:draw_count]))):
                self._verified_variants.setdefault((evaluator.path, use), set()).add(variant)
                return evaluator

    def verify_outputs(self, evaluator: Evaluator, batch: Array) -> bool:
        """Return whether `evaluator` agrees with Python on `batch`. If not, reject its path."""
        if evaluator.path is Path.PYTHON:
            return True
        expected = evaluator.evaluate_vectors(batch)
        return self._accept_outputs(
            evaluator.path, evaluator.subject, batch, evaluator.compute_outputs(batch), expected
        )

    def compute_predictions(self, subject: Subject, batch: Array, compiles: bool, is_vetted: bool) -> Array:
        """Return all outputs for one vector, by output, trial and vector.

        numba compiles the loop only for a repeated call with the vector, as in a simulation.
        """
        key = (subject.id, batch.tobytes())
        paths = [Path.TRIAL_TAPES, *[Path.NUMBA] * (compiles and key in self._predicted_vectors), Path.PYTHON]
        self._predicted_vectors.add(key)
        result_mask = np.ones((len(self.program.names), subject.n_trials), bool)
        while True:
            segment_count = self._count_segments()
            evaluator = self._prepare_evaluator(subject, tape.OUTPUT, result_mask, paths)
            is_due = self._is_check_due(evaluator.path, batch, is_vetted) or self._count_segments() > segment_count
            if not is_due or self.verify_outputs(evaluator, batch):
                return evaluator.compute_outputs(batch)

    def _is_check_due(self, path: Path, batch: Array, is_vetted: bool) -> bool:
        """Return whether the outputs of `path` for the vector in `batch` must be compared with Python.

        That takes a hundred times as long as a tape, which holds for every vector. So tapes are compared at a sample
        of the vectors if there are many, or if the model's own tests compare them.
        """
        key = (path, batch.tobytes())
        if key in self._seen_vectors:
            return False
        count = len(self._seen_vectors)
        self._seen_vectors.add(key)
        if path is not Path.TRIAL_TAPES:
            return True
        if is_vetted:
            return count % _VETTED_CHECK_INTERVAL == 0
        return count < _CHECKED_VECTOR_COUNT or count % _CHECK_INTERVAL == 0

    def compute_python_outputs(self, subject: Subject, batch: Array) -> Array:
        return self.program.evaluate_vectors(make_read_only(subject.trials), subject.n_trials, batch)

    def simulate_choices(
        self, subject: Subject, batch: Array, alternatives: Alternatives, output: int, is_vetted: bool
    ) -> tuple[Array, Array, Array] | None:
        """Return choices drawn on trial tapes and their values of `output`, or None if that path is unavailable.

        The third array has the probability of each alternative that was tried, by alternative and trial.
        A run is compared with Python if `_is_check_due`, or if it traced a transition or tripped a guard.
        """
        if Path.TRIAL_TAPES in self.rejected or not subject.n_trials:
            return None
        fields = subject.trials._asdict()
        option_count = len(next(iter(alternatives.fields.values())))
        candidates = [
            fields | {name: v[option] for name, v in alternatives.fields.items()} for option in range(option_count)
        ]
        tried = np.zeros((option_count, subject.n_trials))
        segment_count = self._count_segments()
        try:
            automaton = self._get_automaton(candidates[0], tape.OUTPUT, len(self.program.names))
            choices, outputs, has_tripped_guard = automaton.simulate_choices(
                candidates, alternatives.counts, alternatives.uniforms, batch, output, self.in_logs, tried
            )
        except TracingError as error:
            self._reject_path(Path.TRIAL_TAPES, str(error), is_disagreement=False)
            return None
        is_due = self._is_check_due(Path.TRIAL_TAPES, batch, is_vetted)
        if has_tripped_guard or is_due or self._count_segments() > segment_count:
            simulated = copy.replace(subject, trials=subject.trials._replace(**alternatives.taken(choices)))
            expected = self.compute_python_outputs(simulated, batch)
            if has_tripped_guard and np.isnan(expected).all():  # Python raised, so the run is invalid.
                return choices, expected[output, :, 0], np.full(tried.shape, np.nan)
            if not self._accept_outputs(Path.TRIAL_TAPES, simulated, batch, outputs, expected):
                return None
        return choices, outputs[output, :, 0], tried

    def _count_segments(self) -> int:
        return sum(automaton.segment_count for automaton in self._automata.values())

    def _prepare_evaluator(self, subject: Subject, use: int, result_mask: Array, paths: list[Path]) -> Evaluator:
        """Return an evaluator on the first of `paths` that is not rejected and can run the loop."""
        for path in paths:
            if path is Path.PYTHON or path in self.rejected or not subject.n_trials:
                continue
            try:
                if path is Path.TRIAL_TAPES:
                    fields = subject.trials._asdict()
                    executable = self._get_automaton(fields, use, len(result_mask)).build_tape(fields, result_mask)
                elif path is Path.SUBJECT_TAPE:
                    executable = self._get_subject_tape(subject, use, result_mask)
                else:
                    executable = self._get_dispatcher(make_read_only(subject.trials))
            except (TracingError, CompilationError) as error:
                self._reject_path(path, str(error), is_disagreement=False)
            else:
                return Evaluator(path, self.program, subject, len(result_mask), executable)
        return Evaluator(Path.PYTHON, self.program, subject, len(result_mask))

    def _get_automaton(self, fields: dict[str, Any], use: int, output_count: int) -> TrialAutomaton:
        read_fields = {name: value for name, value in fields.items() if name in self.program.referenced_names}
        types = (
            (name, value.dtype, value.shape[1:]) if type(value) is np.ndarray else (name, repr(value))
            for name, value in read_fields.items()
        )
        key = (use, output_count, *types)
        if key not in self._automata:
            if len(self._automata) == _MAX_AUTOMATA:
                raise TracingError("the scalar fields that the loop reads differ between subjects")
            self._automata[key] = TrialAutomaton(self.program, read_fields, use)
        return self._automata[key]

    def _get_subject_tape(self, subject: Subject, use: int, result_mask: Array) -> tape.Tape:
        key = compute_digest(self.key, use, result_mask, *subject.trials)
        if key not in _subject_tapes:
            program = self.program
            trials = make_read_only(subject.trials)
            _subject_tapes[key] = trace_subject(
                program.function, program.traced_codes, program.order, trials, use, result_mask
            )
            total = sum(len(cached.code) for cached in _subject_tapes.values())
            while total > _MAX_CACHED_OPERATIONS and len(_subject_tapes) > 1:
                total -= len(_subject_tapes.popitem(last=False)[1].code)
        return _subject_tapes[key]

    def _get_dispatcher(self, trials: Any) -> Any:
        # numba.typeof(trials) takes longer than running the loop.
        key = tuple((field.dtype, field.ndim) if type(field) is np.ndarray else type(field) for field in trials)
        if key not in self._dispatchers:
            self._dispatchers[key] = self.program.compile_for_trials(trials)
        return self._dispatchers[key]

    def _accept_outputs(self, path: Path, subject: Subject, batch: Array, actual: Array, expected: Array) -> bool:
        location = find_disagreement(actual, expected, subject.scored, self.in_logs)
        if location is None:
            return True
        output, trial, vector = location
        program = self.program
        line = program.output_lines[min(output, len(program.output_lines) - 1)]
        arguments = ", ".join(f"{value:.4g}" for value in batch[program.order, vector])
        reason = (
            f"line {line}, in {program.function.__name__}: a faster path gave {program.names[output]} = "
            f"{actual[location]:.8g} and Python {expected[location]:.8g}, on trial {trial + 1} of subject "
            f"{subject.id or '(simulated)'} with the arguments {arguments}"
        )
        self._reject_path(path, reason, is_disagreement=True)
        return False

    def _reject_path(self, path: Path, reason: str, is_disagreement: bool) -> None:
        self.rejected.add(path)
        successor = next(other for other in list(Path)[list(Path).index(path) :] if other not in self.rejected)
        report = log.debug if path is Path.TRIAL_TAPES and not is_disagreement else log.warning
        report("%s %s, which is slower (%s).", self.program.family, successor.value, reason)


def _restore_runner(key: str, program: LoopProgram, in_logs: bool, rejected: set[Path]) -> LoopRunner:
    runner = _runners.setdefault(key, LoopRunner(key, program, in_logs, set()))
    runner.rejected |= rejected
    return runner
