"""Compare the output that a documentation page shows with the output of its example.

Text, integers and the order of lines must be equal. Decimals have a tolerance: the examples are seeded, but float32
kernels round differently on other CPUs, and an adaptive sampler can then take other draws. With Numba, NumPy and
OpenBLAS limited to SSE4.2, log evidences moved by at most 0.04, and other decimals by one unit of their last digit.
The tolerances are larger than that, to allow for the Monte Carlo error of other draws.
"""

import re
from dataclasses import dataclass

NUMBER = re.compile(r"(?<![\w.])<?(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)(?!\w)")
SEGMENT_SEPARATOR = re.compile(r"^(?:\.\.\.)?\n", re.MULTILINE)
LOG_EVIDENCE_SCALES = {"log_evidence": 1, "log_marginal_likelihood": 1, "score": 1, "gap": 1, "ibic": 2}
NOISY_COLUMNS = {"log_evidence_se", "gap_se", "ess_bulk", "ess_tail", "p"}


@dataclass(frozen=True)
class Line:
    template: str
    """The text with # for each number, and single spaces."""
    numbers: list[str]
    columns: list[str]
    """The column name of each of `numbers`, or an empty string outside a table."""

    def get_value(self, column):
        """Return the number in `column`, or 0 if the line has none."""
        return float(self.numbers[self.columns.index(column)]) if column in self.columns else 0.0


def parse_lines(text):
    """Return the lines of `text`. A number's column is the word of the latest header that ends at the same offset."""
    lines = []
    columns_by_offset = {}
    for line in text.splitlines():
        matches = list(NUMBER.finditer(line))
        if not matches:
            columns_by_offset = {word.end(): word[0] for word in re.finditer(r"\S+", line)}
        template = " ".join(NUMBER.sub("#", line).split())
        columns = [columns_by_offset.get(match.end(), "") for match in matches]
        lines.append(Line(template, [match[1] for match in matches], columns))
    return lines


def compute_tolerance(shown_line, column, number):
    """Return the largest accepted difference from `number`, which is in `column` of `shown_line`."""
    if number.lstrip("-").isdigit():
        return 0
    if column in LOG_EVIDENCE_SCALES:  # Half a log unit is half the gap that counts as modest evidence.
        return LOG_EVIDENCE_SCALES[column] * (0.5 + 2 * shown_line.get_value("log_evidence_se"))
    if column in NOISY_COLUMNS:
        return max(0.002, 0.5 * abs(float(number)))
    return max(0.02, 0.05 * abs(float(number)))


def is_line_match(shown_line, printed_line):
    return shown_line.template == printed_line.template and all(
        abs(float(shown) - float(printed)) <= compute_tolerance(shown_line, column, shown)
        for column, shown, printed in zip(shown_line.columns, shown_line.numbers, printed_line.numbers, strict=True)
    )


def is_near_tie(shown_line, printed_line):
    """Whether both lines are rows of a ranking, with gaps that are equal within the tolerance."""
    if "gap" not in shown_line.columns or "gap" not in printed_line.columns:
        return False
    gap = shown_line.get_value("gap")
    return abs(gap - printed_line.get_value("gap")) <= compute_tolerance(shown_line, "gap", str(gap))


def is_segment_match(shown_lines, printed_lines):
    """Whether `printed_lines` start with `shown_lines`. Near-tied rows of a ranking may be swapped."""
    return len(shown_lines) <= len(printed_lines) and all(
        is_line_match(shown_line, printed_line)
        or (is_near_tie(shown_line, printed_line) and any(is_line_match(shown_line, line) for line in printed_lines))
        for shown_line, printed_line in zip(shown_lines, printed_lines, strict=False)
    )


def find_unmatched_segments(shown, printed):
    """Return the segments of `shown` that are not consecutive lines of `printed`.

    Blank lines and `...` separate segments. Their order is free, because stdout and stderr are buffered separately.
    """
    printed_lines = parse_lines(printed)
    unmatched_segments = []
    for segment in filter(None, SEGMENT_SEPARATOR.split(shown)):
        shown_lines = parse_lines(segment)
        if not any(is_segment_match(shown_lines, printed_lines[index:]) for index in range(len(printed_lines))):
            unmatched_segments.append(segment)
    return unmatched_segments
