"""The kernels of the four predictors (Éltető et al. 2022 and its S2 Appendix).

A row of `masses` holds either M(u) of a context or m(u, w) of one of its symbols. Rather than decay every
mass on every trial, new customers and alpha grow by exp(1 / tau), which leaves all ratios the same.
"""

from trialwise.compiled import (
    Lanes,
    any_lane,
    exp,
    is_single,
    kernel,
    load,
    maximum,
    minimum,
    splat_like,
    step,
    store,
    where,
)
from trialwise.extend import Array

HIERARCHICAL, UNIFORM, STACKED = range(3)

# An event's mass rows at one level: M(u), m(u, w) of the learned symbol, and m(u, w) of the queried symbol.
CONTEXT, LEARNED, QUERIED = range(3)

# Rows of `levels[n]`, the working memory of level n. P_base is the prediction of the level below, or uniform.
ALPHA = 0
TAU = 1
GROWTH = 2  # exp(1 / tau)
WEIGHT = 3  # The mass of a customer who is seated now.
BACKOFF_MASS = 4  # alpha P_base(learned)
TOTAL_MASS = 5  # m(u, learned) + alpha P_base(learned)
SEATED = 6  # The fraction of the customer that is seated at this level.
DIRECT_TERM = 7  # m(u, queried) / (M(u) + alpha)
BACKOFF_WEIGHT = 8  # alpha / (M(u) + alpha)
PREDICTION = 9  # P(queried | u)
RETENTION = 10  # What the start of a session multiplies all masses by. Only level 0 has it.
LEVEL_ROWS = 11
OUTPUT_ROWS = slice(SEATED, RETENTION)


@step
def get_max_log_weight(levels: Array) -> float:
    """Return the log of the weight before which masses are rescaled, to prevent overflow."""
    return 60.0 if is_single(levels) else 300.0


@step
def flush_to_zero(mass: Lanes) -> Lanes:
    """Return `mass`, or zero where it is negligible. Denormal numbers are slow."""
    return where(mass > (1e-20 if is_single(mass) else 1e-100), mass, 0.0)


@step
def compute_decay_rate(levels: Array, n: int) -> Lanes:
    """Return 1 / tau of level `n`, capped at `get_max_log_weight`."""
    return minimum(1.0 / load(levels, (n, TAU)), get_max_log_weight(levels))


@step
def predict_symbol(rule: int, masses: Array, rows: Array, levels: Array, p_uniform: float, keep_outputs: bool) -> Lanes:
    """Return the probability of one event's queried symbol, and store in `levels` the masses that seating needs."""
    p_queried = p_learned = splat_like(levels, p_uniform)
    p_sum = splat_like(levels, 0.0)
    n_levels = 0
    for n in range(len(rows)):
        if rows[n, CONTEXT] < 0:
            break
        n_levels += 1
        weight = load(levels, (n, WEIGHT))
        context_mass = load(masses, rows[n, CONTEXT])
        alpha = load(levels, (n, ALPHA)) * weight
        normaliser = 1.0 / (context_mass + alpha)
        # ddCRP(w | u, base) = m(u, w) / (M(u) + alpha) + alpha / (M(u) + alpha) * P_base(w)
        direct_term = load(masses, rows[n, QUERIED]) * normaliser
        backoff_weight = alpha * normaliser
        p_base = p_queried if rule == HIERARCHICAL else splat_like(levels, p_uniform)
        p_level = direct_term + backoff_weight * p_base
        if rule == HIERARCHICAL:
            backoff_mass = alpha * p_learned
            total_mass = load(masses, rows[n, LEARNED]) + backoff_mass
            store(levels, (n, BACKOFF_MASS), backoff_mass)
            store(levels, (n, TOTAL_MASS), total_mass)
            p_queried = p_level
            p_learned = total_mass * normaliser
        elif rule == UNIFORM:
            p_sum += p_level
        else:  # The deepest level with M > 1, or else level 0.
            p_queried = p_level if n == 0 else where(context_mass > weight, p_level, p_queried)
        if keep_outputs:
            store(levels, (n, DIRECT_TERM), direct_term)
            store(levels, (n, BACKOFF_WEIGHT), backoff_weight)
            store(levels, (n, PREDICTION), p_level)
    return p_sum * (1.0 / n_levels) if rule == UNIFORM and n_levels else p_queried


@step
def seat_customer(
    rule: int, masses: Array, rows: Array, levels: Array, uniforms: Array, event: int, keep_outputs: bool
) -> None:
    """Seat a customer from the deepest level down. With no `uniforms`, seat the expected fraction of one."""
    fraction = splat_like(levels, 1.0)
    for n in range(len(rows) - 1, -1, -1):
        if rows[n, CONTEXT] < 0:
            continue
        customer = fraction * load(levels, (n, WEIGHT))
        store(masses, rows[n, CONTEXT], load(masses, rows[n, CONTEXT]) + customer)
        store(masses, rows[n, LEARNED], load(masses, rows[n, LEARNED]) + customer)
        if keep_outputs:
            store(levels, (n, SEATED), fraction)
        if rule == HIERARCHICAL and n > 0:
            # P(back off to level n - 1) = alpha P_base / (m + alpha P_base)
            backoff_mass = load(levels, (n, BACKOFF_MASS))
            total_mass = load(levels, (n, TOTAL_MASS))
            if len(uniforms):
                fraction = where(backoff_mass > total_mass * uniforms[event, n], fraction, 0.0)
            else:
                fraction *= backoff_mass / total_mass


@step
def rescale_masses(
    masses: Array,
    rows: Array,
    time: Array,
    elapsed: Array,
    first_event: int,
    span: int,
    memory: Array,
    row_events: Array,
) -> None:
    """Decay the masses that are used within `span` trials of `first_event`, to match weights of 1.

    `row_events[row]` is the event to which that row was last decayed.
    """
    n_levels = rows.shape[1]
    for n in range(n_levels):
        event = first_event
        while 0 < event < len(time) and time[event] < time[first_event] + span:
            for row in rows[event, n]:
                if row >= 0 and row_events[row] < first_event:
                    exponent = splat_like(memory, 0.0)
                    for condition in range(elapsed.shape[1]):
                        age = elapsed[first_event, condition] - elapsed[row_events[row], condition]
                        exponent -= compute_decay_rate(memory, condition * n_levels + n) * age
                    store(masses, row, flush_to_zero(load(masses, row) * exp(exponent)))
                    row_events[row] = first_event
            event += 1


@kernel
def run_events(
    rule: int,
    time: Array,
    conditions: Array,
    elapsed: Array,
    rows: Array,
    session_starts: Array,
    p_uniform: float,
    uniforms: Array,
    memory: Array,
    masses: Array,
    row_events: Array,
    out: Array,
    outputs: Array,
) -> None:
    """Add each seating's probabilities to `out`, for the tile of candidates whose parameters are in `memory`.

    `memory` has the levels of each within-subject condition in turn. `conditions` has each event's, and `elapsed` the
    trials up to each event in each. `masses[seating]` holds the masses at the first event. If `outputs` has rows, it
    receives the first candidate's `OUTPUT_ROWS` values, by level, seating and event.
    """
    n_events = len(time)
    n_levels = rows.shape[1]
    keep_outputs = len(outputs) > 0
    span = 2**40  # Trials between rescalings, limited by the shortest tau.
    for n in range(len(memory)):
        for lane in range(memory.shape[2]):
            span = max(1, int(min(get_max_log_weight(memory) * memory[n, TAU, lane], span)))
        store(memory, (n, GROWTH), exp(compute_decay_rate(memory, n)))
    for seating in range(len(masses)):
        seating_masses = masses[seating]
        seating_uniforms = uniforms[seating]
        for row in range(len(row_events)):
            row_events[row] = 0
        next_rescale_time = time[0]
        session = 0
        first_level = 0
        for event in range(n_events):
            if conditions[event] * n_levels != first_level:
                for n in range(n_levels):
                    store(memory, (conditions[event] * n_levels + n, WEIGHT), load(memory, (first_level + n, WEIGHT)))
                first_level = conditions[event] * n_levels
            levels = memory[first_level:]
            if session < len(session_starts) and event == session_starts[session]:
                session += 1
                for row in range(len(row_events)):
                    store(seating_masses, row, flush_to_zero(load(seating_masses, row) * load(levels, (0, RETENTION))))
            if time[event] >= next_rescale_time:
                rescale_masses(seating_masses, rows, time, elapsed, event, span, memory, row_events)
                next_rescale_time = time[event] + span
                for n in range(n_levels):
                    store(levels, (n, WEIGHT), 1.0)
            elif time[event] > time[event - 1]:
                for n in range(n_levels):
                    store(levels, (n, WEIGHT), load(levels, (n, WEIGHT)) * load(levels, (n, GROWTH)))
            probability = predict_symbol(rule, seating_masses, rows[event], levels, p_uniform, keep_outputs)
            store(out, event, load(out, event) + probability)
            seat_customer(rule, seating_masses, rows[event], levels, seating_uniforms, event, keep_outputs)
            for n in range(n_levels if keep_outputs else 0):
                for k in range(len(outputs) if rows[event, n, CONTEXT] >= 0 else 0):
                    outputs[k, n, seating, event] = levels[n, SEATED + k, 0]


@kernel
def replay_customers(
    customers: Array, time: Array, rows: Array, row_map: Array, now: int, levels: Array, masses: Array
) -> None:
    """Add the earlier `customers` to `masses`, each with weight exp(-age / tau) at time `now`.

    `row_map` maps a row of the stream to a row of `masses`, or to -1 if the segment does not use it.
    """
    for n in range(len(levels)):
        decay = exp(0.0 - compute_decay_rate(levels, n))
        weight = splat_like(levels, 1.0)
        weight_time = now
        for event in range(customers.shape[1] - 1, -1, -1):
            if time[event] < weight_time:
                weight = where(weight > 1e-24, weight * decay, 0.0)
                weight_time = time[event]
                if not any_lane(weight > 0.0):
                    break
            if rows[event, n, CONTEXT] < 0:
                continue
            context = row_map[rows[event, n, CONTEXT]]
            learned = row_map[rows[event, n, LEARNED]]
            for seating in range(len(customers) if context >= 0 else 0):
                customer = weight * customers[seating, event, n]
                store(masses, (seating, context), load(masses, (seating, context)) + customer)
                if learned >= 0:
                    store(masses, (seating, learned), load(masses, (seating, learned)) + customer)


@kernel
def interpolate_masses(grid: Array, nodes: Array, weights: Array, edges: Array, block: Array, masses: Array) -> None:
    """Fill `masses` with weighted sums over neighbouring nodes of `grid[node, seating, block of rows]`.

    By level and candidate, `nodes` has the first node to use, and `weights` a weight for each from there.
    """
    width = masses.shape[2]
    for seating in range(len(masses)):
        for n in range(len(nodes)):
            for index in range(edges[n] // width, (edges[n + 1] + width - 1) // width):
                for lane in range(width):  # Here the lanes run over rows, and the copy below transposes them.
                    mass = splat_like(masses, 0.0)
                    for j in range(weights.shape[2]):
                        mass += weights[n, lane, j] * load(grid, (nodes[n, lane] + j, seating, index))
                    store(block, lane, maximum(mass, 0.0))
                for row in range(max(edges[n], index * width), min(edges[n + 1], (index + 1) * width)):
                    for lane in range(width):
                        masses[seating, row, lane] = block[lane, row & (width - 1)]
