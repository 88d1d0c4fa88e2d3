"""The one agent behind every RL family. Equation numbers are those of Dezfouli & Balleine (2019), S1 Text.

Actions are 0 (L) and 1 (R), states 0 (S1) and 1 (S2), and -1 is missing. R commonly leads to S1.
Every value is stored less the initial value, on which no choice depends. Single precision would otherwise round away
the updates of a tiny learning rate, which a large beta makes matter.
"""

from typing import Any, NamedTuple

from trialwise.compiled import (
    Lanes,
    exp,
    is_single,
    load,
    log,
    log_add,
    log_sigmoid,
    maximum,
    minimum,
    splat_like,
    step,
    store,
    where,
)
from trialwise.extend import Array

# Rows of the agent's memory: its parameters, then its tables of values.
BETA1, BETA2, ETA1, ETA2, ALPHA1, LAMBDA, W, K1, K2, PHI, INTERRUPT = range(11)
# These stay 0 if a batch lacks their rows.
SIDE_BIAS, SIDE_BIAS2, PERSEVERATION2, TRACE_WEIGHT, TRACE_WEIGHT2, TRACE_RATE = range(11, 17)
Q2 = 17  # Four rows, by state and action.
MF = 21  # Two rows, by first action.
MB_SEQUENCE = 23  # Four rows, by first and second action.
MF_SEQUENCE = 27
TRACE = 31  # The choice trace of R less that of L, at the first stage.
TRACE2 = 32  # Two rows of the same, by state.
SEQUENCE_WEIGHT = 34  # Four rows of exp(logit) without k2. A trial changes only one of them.
BONUS_WEIGHT = 38  # Two rows: 1, and exp(k2) for the sequence that is repeated.
MB_WEIGHT = 40  # beta1 * w * (2 * common - 1)
MF_WEIGHT = 41  # beta1 * (1 - w)
# The terms of a logit that depend on no value are tabulated, so that their number does not affect a trial's cost.
SINGLE_BONUS = 42  # Six rows, by previous first action + 1 and action.
RIVAL_BONUS = 48  # The same rows, of the other action's bonus less this one's.
SEQUENCE_BONUS = 54  # Four rows, by first action and whether the sequence is repeated.
SECOND_BONUS = 58  # Twelve rows of log odds, by previous action in the state + 1, state and action.
LOG_SUM = 70
EXPONENT = 71
BATCH = 72  # The parameters of every within-subject level follow.

_MAX_SINGLE_LOGIT = 34.0

type History = tuple[int, int, int, int]
"""The previous trial's two actions, and the latest action in each state. Each is -1 if there is none."""
EMPTY_HISTORY = (-1, -1, -1, -1)


class AgentConfig(NamedTuple):
    """The structural differences between families: which options are on offer, and the backup target."""

    singles: bool
    sequences: bool
    chosen_value_target: bool
    """Daw et al. (2011) back up the value of the chosen second action, where eq. 17 takes the best."""
    initial_value: float
    has_traces: bool


@step
def get_absent_logit(memory: Array) -> Lanes:
    """Return the logit of an option that is not on offer. It is finite, so that `log_add` can subtract it."""
    return splat_like(memory, -1e37 if is_single(memory) else -1e300)


@step
def get_row(table: int, first: int, second: int) -> int:
    return table + 2 * first + second


@step
def compute_state_value(memory: Array, state: int) -> Lanes:
    """Eqs. 6 and 19."""
    return maximum(load(memory, get_row(Q2, state, 0)), load(memory, get_row(Q2, state, 1)))


@step
def compute_model_based_value(memory: Array, action: int, common: float) -> Lanes:
    """Eqs. 1 and 5."""
    return common * compute_state_value(memory, 1 - action) + (1 - common) * compute_state_value(memory, action)


@step
def mix_values(memory: Array, model_based: Lanes, model_free: Lanes) -> Lanes:
    """Eq. 21."""
    return model_free + load(memory, W) * (model_based - model_free)


@step
def compute_sequence_value(memory: Array, first: int, second: int) -> Lanes:
    model_based = load(memory, get_row(MB_SEQUENCE, first, second))
    return mix_values(memory, model_based, load(memory, get_row(MF_SEQUENCE, first, second)))


@step
def compute_single_logit(memory: Array, common: float, action: int, last1: int) -> Lanes:
    """Eqs. 9 and 11, for a first action alone."""
    value = mix_values(memory, compute_model_based_value(memory, action, common), load(memory, MF + action))
    return load(memory, BETA1) * value + load(memory, get_row(SINGLE_BONUS, last1 + 1, action))


@step
def compute_sequence_logit(memory: Array, first: int, second: int, repeats: bool) -> Lanes:
    """Eqs. 9 and 11, for a sequence."""
    bonus = load(memory, get_row(SEQUENCE_BONUS, first, int(repeats)))
    return load(memory, BETA1) * compute_sequence_value(memory, first, second) + bonus


@step
def compute_trace_logit(memory: Array, weight: int, trace: int, action: int) -> Lanes:
    """Return what the row `trace`, times the row `weight`, adds to the log odds of `action`."""
    return load(memory, weight) * load(memory, trace) * (2 * action - 1)


@step
def compute_second_stage_logit(memory: Array, agent: AgentConfig, state: int, action: int, history: History) -> Lanes:
    """Eqs. 7 and 8: the log odds of `action`."""
    last_in_state = history[3] if state == 1 else history[2]
    advantage = load(memory, get_row(Q2, state, action)) - load(memory, get_row(Q2, state, 1 - action))
    bonus = load(memory, get_row(SECOND_BONUS + 4 * (last_in_state + 1), state, action))
    if agent.has_traces:
        bonus += compute_trace_logit(memory, TRACE_WEIGHT2, TRACE2 + state, action)
    return load(memory, BETA2) * advantage + bonus


@step
def compute_first_stage_logits(
    memory: Array, agent: AgentConfig, common: float, action: int, second: int, last1: int, last2: int
) -> tuple[Lanes, Lanes, Lanes]:
    """For the options that begin with `action`: alone, then `second`, then the other action."""
    single = matching = differing = get_absent_logit(memory)
    if agent.singles:
        single = compute_single_logit(memory, common, action, last1)
    if agent.sequences:
        matching = compute_sequence_logit(memory, action, second, (action == last1) & (second == last2))
        differing = compute_sequence_logit(memory, action, 1 - second, (action == last1) & (1 - second == last2))
    return single, matching, differing


@step
def compute_log_probabilities(
    memory: Array, agent: AgentConfig, common: float, action1: int, state: int, action2: int, history: History
) -> tuple[Lanes, Lanes]:
    """ln P(action1) and ln P(action2), by eqs. 9 and 12-15. They are exact however small the probability."""
    last1, last2, _, _ = history
    single, matching, differing = compute_first_stage_logits(memory, agent, common, action1, action2, last1, last2)
    rival = compute_first_stage_logits(memory, agent, common, 1 - action1, action2, last1, last2)
    sequences = log_add(matching, differing)
    interrupt = load(memory, INTERRUPT)
    log_action_weight = log_add(single, sequences)
    log_odds = log_action_weight - log_add(rival[0], log_add(rival[1], rival[2]))
    log_p1 = log_sigmoid(log_odds + compute_trace_logit(memory, TRACE_WEIGHT, TRACE, action1))
    interrupted = where(interrupt > 0.0, log(interrupt), get_absent_logit(memory))
    completed = where(interrupt < 1.0, log(1.0 - interrupt), get_absent_logit(memory))
    new_decision = log_add(single, interrupted + sequences) + log_sigmoid(
        compute_second_stage_logit(memory, agent, state, action2, history)
    )
    return log_p1, log_add(new_decision, completed + matching) - log_action_weight


@step
def can_overflow(vector: Array, agent: AgentConfig) -> bool:
    """Return whether a parameter vector is too extreme for `compute_joint_probability`.

    Values lie in the span of the rewards and the initial value, except that eligibility can carry MF(a) beyond it.
    In single precision only the weights of options must not overflow, as the probability has a floor.
    """
    span = max(agent.initial_value, 1.0) - min(agent.initial_value, 0.0)
    bonus = abs(vector[K1]) + abs(vector[K2])
    for row in range(SIDE_BIAS, len(vector)):
        bonus += abs(vector[row])
    if is_single(vector):
        max_value = max(agent.initial_value, 1 - agent.initial_value) + vector[LAMBDA] * span
        return agent.sequences and max_value * vector[BETA1] + bonus > 80.0
    return span * ((1.0 + vector[LAMBDA]) * vector[BETA1] + vector[BETA2]) + bonus + abs(vector[PHI]) > 690.0


@step
def compute_odds(logit: Lanes) -> Lanes:
    """Return the odds against a choice. Single precision caps them, which overstates only a hopeless likelihood."""
    return exp(minimum(logit, _MAX_SINGLE_LOGIT) if is_single(logit) else logit)


@step
def update_sequence_weight(memory: Array, first: int, second: int) -> None:
    store(memory, get_row(SEQUENCE_WEIGHT, first, second), exp(compute_sequence_logit(memory, first, second, False)))


@step
def get_sequence_weight(memory: Array, first: int, second: int, last1: int, last2: int) -> Lanes:
    bonus = load(memory, BONUS_WEIGHT + int((first == last1) & (second == last2)))
    return load(memory, get_row(SEQUENCE_WEIGHT, first, second)) * bonus


@step
def compute_joint_probability(
    memory: Array, agent: AgentConfig, common: float, action1: int, state: int, action2: int, history: History
) -> Lanes:
    """P(action1) * P(action2), or P(action1) if there was no second choice: the same equations, with no logarithm.

    This second form of the policy is kept because it is several times as fast (see the `kernels` benchmark).
    """
    last1, last2, _, _ = history
    total2 = (
        1.0 + compute_odds(0.0 - compute_second_stage_logit(memory, agent, state, action2, history))
        if action2 >= 0
        else splat_like(memory, 1.0)
    )
    if not agent.sequences:
        # The other first action's logit less this one's, by eqs. 1, 5, 11 and 21.
        model_based = compute_state_value(memory, action1) - compute_state_value(memory, 1 - action1)
        model_free = load(memory, MF + 1 - action1) - load(memory, MF + action1)
        against = load(memory, MB_WEIGHT) * model_based + load(memory, MF_WEIGHT) * model_free
        against += load(memory, get_row(RIVAL_BONUS, last1 + 1, action1))
        if agent.has_traces:
            against -= compute_trace_logit(memory, TRACE_WEIGHT, TRACE, action1)
        return 1.0 / ((1.0 + compute_odds(against)) * total2)
    single = rivals = splat_like(memory, 0.0)
    if agent.singles:
        single = exp(compute_single_logit(memory, common, action1, last1))
        rivals = exp(compute_single_logit(memory, common, 1 - action1, last1))
    for second in range(2):
        rivals += get_sequence_weight(memory, 1 - action1, second, last1, last2)
    if agent.has_traces:
        rivals *= exp(compute_trace_logit(memory, TRACE_WEIGHT, TRACE, 1 - action1))
    matching = get_sequence_weight(memory, action1, max(action2, 0), last1, last2)
    sequences = matching + get_sequence_weight(memory, action1, 1 - max(action2, 0), last1, last2)
    interrupt = load(memory, INTERRUPT) if action2 >= 0 else splat_like(memory, 1.0)
    new_decision = single + interrupt * sequences
    completed = (1.0 - interrupt) * matching
    probability = (new_decision / total2 + completed) / (single + sequences + rivals)
    return maximum(probability, 1e-30) if is_single(memory) else probability


@step
def derive_weights(memory: Array, common: float) -> None:
    """Store the sums and products of parameters that every trial uses."""
    store(memory, MB_WEIGHT, load(memory, BETA1) * load(memory, W) * (2 * common - 1))
    store(memory, MF_WEIGHT, load(memory, BETA1) * (1.0 - load(memory, W)))
    for action in range(2):
        side_bias = load(memory, SIDE_BIAS) * action
        store(memory, get_row(SEQUENCE_BONUS, action, 0), side_bias)
        store(memory, get_row(SEQUENCE_BONUS, action, 1), side_bias + load(memory, K2))
        side = 2 * action - 1
        for last in range(-1, 2):
            repeat = 0 if last < 0 else 1 if action == last else -1
            store(memory, get_row(SINGLE_BONUS, last + 1, action), side_bias + load(memory, K1) * int(action == last))
            rival_bonus = 0.0 - load(memory, SIDE_BIAS) * side - load(memory, K1) * repeat
            store(memory, get_row(RIVAL_BONUS, last + 1, action), rival_bonus)
            bonus = load(memory, SIDE_BIAS2) * side + load(memory, PERSEVERATION2) * repeat
            for state in range(2):  # The discriminative actions are L in S1 and R in S2.
                discrimination = load(memory, PHI) * (1 if action == state else -1)
                store(memory, get_row(SECOND_BONUS + 4 * (last + 1), state, action), bonus + discrimination)


@step
def start_trial(
    memory: Array, agent: AgentConfig, common: float, reset: int, level: int, row_count: int, history: History
) -> History:
    """Load the `row_count` parameters of `level` unless that is -1, and reset all values if `reset` is set.

    Return `history`, which is empty after a reset.
    """
    if level < 0 and not reset:
        return history
    if level >= 0:
        for row in range(row_count):
            store(memory, row, load(memory, BATCH + level * row_count + row))
        derive_weights(memory, common)
    for row in range(Q2, SEQUENCE_WEIGHT if reset else Q2):
        store(memory, row, 0.0)
    if agent.sequences:
        store(memory, BONUS_WEIGHT, 1.0)
        store(memory, BONUS_WEIGHT + 1, exp(load(memory, K2)))
        for pair in range(4):
            update_sequence_weight(memory, pair // 2, pair % 2)
    return EMPTY_HISTORY if reset else history


@step
def advance_history(history: History, action1: int, state: int, action2: int) -> History:
    """Return `history` after a trial. If it ended early, `state` and `action2` are -1."""
    _, _, last_in_s1, last_in_s2 = history
    return action1, action2, action2 if state == 0 else last_in_s1, action2 if state == 1 else last_in_s2


@step
def update_value(memory: Array, row: int, rate: int, target: Any) -> None:
    """Eqs. 3 and 17: move a value toward a target."""
    value = load(memory, row)
    store(memory, row, value + load(memory, rate) * (target - value))


@step
def update_traces(memory: Array, action1: int, state: int, action2: int) -> None:
    """Move the trace of each choice that was made toward 1 for R, or -1 for L."""
    update_value(memory, TRACE, TRACE_RATE, 2.0 * action1 - 1.0)
    if action2 >= 0:
        update_value(memory, TRACE2 + state, TRACE_RATE, 2.0 * action2 - 1.0)


@step
def update_tables(memory: Array, agent: AgentConfig, action1: int, state: int, action2: int, reward: float) -> Any:
    """Update every table after a complete trial, and return the two prediction errors."""
    target = reward - agent.initial_value + 1e-20  # A value that decayed to 0 would pass through slow denormals.
    chosen = load(memory, get_row(Q2, state, action2))
    reward_error = target - chosen
    model_free = load(memory, MF + action1)
    state_error = (chosen if agent.chosen_value_target else compute_state_value(memory, state)) - model_free
    eligible = state_error + load(memory, LAMBDA) * reward_error  # Eqs. 17 and 20.
    store(memory, MF + action1, model_free + load(memory, ALPHA1) * eligible)
    update_value(memory, get_row(Q2, state, action2), ETA1, target)
    if agent.sequences:
        update_value(memory, get_row(MB_SEQUENCE, action1, action2), ETA2, target)
        update_value(memory, get_row(MF_SEQUENCE, action1, action2), ETA1, target)
        update_sequence_weight(memory, action1, action2)
    return state_error, reward_error
