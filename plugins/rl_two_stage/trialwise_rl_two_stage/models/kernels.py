"""The agent's loops over a subject's trials: to score them, and to simulate them.

`events` has a row per trial: action1, state, action2, whether values are reset before it, whether it is scored, and
the index of its within-subject level if that is new, or else -1. The rewards come apart from it, as they may be graded.
"""

import math
from typing import Any

from trialwise.compiled import Lanes, any_lane, exp, frexp, gather, kernel, load, log, splat_like, step, store
from trialwise.extend import Array
from trialwise_rl_two_stage.models.agent import (
    BATCH,
    EMPTY_HISTORY,
    EXPONENT,
    LOG_SUM,
    MF,
    Q2,
    AgentConfig,
    advance_history,
    can_overflow,
    compute_joint_probability,
    compute_log_probabilities,
    compute_model_based_value,
    compute_sequence_value,
    get_row,
    start_trial,
    update_tables,
    update_traces,
)

# Rows of a trial's outputs.
LOG_P1, LOG_P2, VALUE_MB, VALUE_MF, VALUE_STAGE2, VALUE_SEQUENCE, STATE_ERROR, REWARD_ERROR = range(8)
OUTPUT_ROWS = 8


@kernel
def score_batch(
    batch: Array,
    extremes: Array,
    events: Array,
    rewards: Array,
    common: float,
    structure: Any,
    memory: Array,
    order: Array,
    out: Array,
    outputs: Array,
) -> None:
    """Write the log likelihood of each column of `batch` to `out`. If `outputs` has rows, it receives each trial.

    `batch` has the parameters of each level in turn, and `extremes` each parameter's largest size over the levels.
    Extreme vectors are put last in `order`, so that they take no others with them onto the slow form of the policy.
    """
    agent = AgentConfig(*structure)
    n_ordinary = n_extreme = 0
    for column in range(len(out)):
        if len(outputs) or can_overflow(extremes[:, column], agent):
            n_extreme += 1
            order[len(out) - n_extreme] = column
        else:
            order[n_ordinary] = column
            n_ordinary += 1
    first = 0
    while first < len(out):
        ordinary = first < n_ordinary
        columns = order[first : min(first + memory.shape[1], n_ordinary if ordinary else len(out))]
        gather(batch, columns, memory[BATCH:])
        if ordinary and not agent.sequences:  # Stated as constants, the options compile to a shorter loop.
            singles_only = AgentConfig(True, False, agent.chosen_value_target, agent.initial_value, agent.has_traces)
            _accumulate_likelihood(memory, singles_only, events, rewards, common, len(extremes), False, outputs)
        elif ordinary:
            _accumulate_likelihood(memory, agent, events, rewards, common, len(extremes), False, outputs)
        else:
            _accumulate_likelihood(memory, agent, events, rewards, common, len(extremes), True, outputs)
        for lane in range(len(columns)):
            out[columns[lane]] = memory[LOG_SUM, lane] + math.log(2) * memory[EXPONENT, lane]
        first += len(columns)


@step
def _accumulate_likelihood(
    memory: Array,
    agent: AgentConfig,
    events: Array,
    rewards: Array,
    common: float,
    row_count: int,
    in_logs: bool,
    outputs: Array,
) -> None:
    """Store the likelihood in `memory` as exp(LOG_SUM) * 2**EXPONENT. Unless `in_logs`, that takes one logarithm."""
    total = exponent = splat_like(memory, 0.0)
    product = splat_like(memory, 1.0)
    keep_outputs = in_logs and len(outputs) > 0
    history = EMPTY_HISTORY
    for t in range(len(events)):
        action1 = events[t, 0]
        state = events[t, 1]
        action2 = events[t, 2]
        reward = rewards[t]
        history = start_trial(memory, agent, common, events[t, 3], events[t, 5], row_count, history)
        if in_logs:
            log_p1, log_p2 = compute_log_probabilities(
                memory, agent, common, action1, max(state, 0), max(action2, 0), history
            )
            if events[t, 4]:
                total += (log_p1 + log_p2) if action2 >= 0 else log_p1
            if keep_outputs:
                _store_predictions(memory, common, action1, state, action2, log_p1, log_p2, outputs[t])
        elif events[t, 4]:
            probability = compute_joint_probability(memory, agent, common, action1, state, action2, history)
            product, exponent_change = frexp(product * probability)
            exponent += exponent_change
        if reward >= 0:
            state_error, reward_error = update_tables(memory, agent, action1, state, action2, reward)
            if keep_outputs:
                store(outputs, (t, STATE_ERROR), state_error)
                store(outputs, (t, REWARD_ERROR), reward_error)
        if agent.has_traces:
            update_traces(memory, action1, state, action2)
        history = advance_history(history, action1, state, action2)
    for row in range(BATCH, len(memory)):  # Both forms can lose a NaN parameter, and give an ordinary number for it.
        total += 0.0 * load(memory, row)
    store(memory, LOG_SUM, total + log(product))
    store(memory, EXPONENT, exponent)


@step
def _store_predictions(
    memory: Array, common: float, action1: int, state: int, action2: int, log_p1: Lanes, log_p2: Lanes, outputs: Array
) -> None:
    store(outputs, LOG_P1, log_p1)
    store(outputs, VALUE_MB, compute_model_based_value(memory, action1, common))
    store(outputs, VALUE_MF, load(memory, MF + action1))
    if action2 >= 0:
        store(outputs, LOG_P2, log_p2)
        store(outputs, VALUE_STAGE2, load(memory, get_row(Q2, state, action2)))
        store(outputs, VALUE_SEQUENCE, compute_sequence_value(memory, action1, action2))


@kernel
def simulate_choices(
    events: Array, common: float, structure: Any, draws: Any, row_count: int, memory: Array, actions: Array
) -> None:
    """Write to `actions` the choices of the parameters in `memory`. `draws` is the task's `RandomDraws`, as a tuple."""
    agent = AgentConfig(*structure)
    rare, pays, switches, uniforms = draws
    history = EMPTY_HISTORY
    phase = 0
    for t in range(len(events)):
        history = start_trial(memory, agent, common, events[t, 3], events[t, 5], row_count, history)
        action1 = action2 = state = 1
        for stage in range(2):  # Each time, the probability of R, given what has been chosen so far.
            log_p = compute_log_probabilities(memory, agent, common, action1, state, 1, history)
            actions[stage, t] = any_lane(exp(log_p[stage]) > uniforms[stage, t])
            action1 = actions[0, t]
            action2 = actions[stage, t]
            state = (1 - action1) ^ rare[t]
        reward = pays[t, phase, state, action2]
        update_tables(memory, agent, action1, state, action2, reward)
        update_traces(memory, action1, state, action2)
        history = advance_history(history, action1, state, action2)
        phase ^= int(switches[t] and reward > 0)
