"""Loop models in ten common coding styles, for the tests and the benchmarks."""

import math

import numpy as np

import trialwise as tw

BETA = tw.Parameter("beta", lower=0, mean=1, sd=1)
ETA = tw.Parameter("eta", 0, 1)


def compute_logistic(x):
    if x > 0:
        return 1 / (1 + math.exp(-x))
    odds = math.exp(x)
    return odds / (1 + odds)


def softmax(values):
    weights = np.exp(values - values.max())
    return weights / np.sum(weights)


@tw.loop_model("two-stage", BETA, ETA, tw.Parameter("eta_loss", 0, 1))
def TwoRates(trials, beta, eta, eta_loss):
    p1 = np.ones(len(trials.state))
    p2 = np.ones(len(trials.state))
    q1 = np.zeros(2)
    q2 = np.zeros((2, 2))
    for t in range(len(p1)):
        a = trials.action1[t]
        s = trials.state[t]
        b = trials.action2[t]
        r = trials.reward[t]
        p1[t] = 1 / (1 + np.exp(-beta * (q1[a] - q1[1 - a])))
        if r < 0:
            continue
        p2[t] = 1 / (1 + np.exp(-beta * (q2[s, b] - q2[s, 1 - b])))
        error = q2[s, b] - q1[a]
        if error > 0:
            q1[a] += eta * error
        else:
            q1[a] += eta_loss * error
        q2[s, b] += eta * (r - q2[s, b])
    return p1, p2


@tw.loop_model("two-stage", BETA, ETA, tw.Parameter("decay", 0, 1))
def FourSequences(trials, beta, eta, decay):
    p = np.ones((2, len(trials.state)))
    q = np.zeros(4)
    for t in range(p.shape[1]):
        policy = softmax(beta * q)
        first = 2 * trials.action1[t]
        p[0, t] = policy[first : first + 2].sum()
        if trials.reward[t] >= 0:
            pair = first + trials.action2[t]
            p[1, t] = policy[pair] / p[0, t]
            q *= decay
            q[pair] += eta * (trials.reward[t] - q[pair])
    return p[0], p[1]


@tw.loop_model("two-stage", BETA, tw.Parameter("drift", 0, 1), tw.Parameter("bonus", sd=1))
def Kalman(trials, beta, drift, bonus):
    p1 = np.full(len(trials.state), 0.5)
    p2 = np.ones(len(trials.state))
    mean = np.full((2, 2), 0.5)
    variance = np.ones((2, 2))
    for t in range(len(p1)):
        s = trials.state[t]
        a = trials.action2[t]
        r = trials.reward[t]
        if r >= 0:
            value = mean[s] + bonus * np.sqrt(variance[s])
            p2[t] = compute_logistic(beta * (value[a] - value[1 - a]))
            gain = variance[s, a] / (variance[s, a] + 0.25)
            mean[s, a] += gain * (r - mean[s, a])
            variance[s, a] *= 1 - gain
        variance += drift**2
    return p1, p2


@tw.loop_model("serial-rt", tw.Parameter("alpha", lower=0), tw.Parameter("keep", 0, 1, mean=3))
def Counter(trials, alpha, keep):
    p = np.empty(len(trials.stimulus))
    counts = np.zeros((4, 4, 4))
    k = trials.n_stimuli
    before = 0
    last = 0
    for t in range(len(p)):
        row = counts[before, last]
        p[t] = (row[trials.response[t]] + alpha / k) / (row.sum() + alpha)
        row *= keep
        row[trials.stimulus[t]] += 1
        before = last
        last = trials.stimulus[t]
    return p


@tw.loop_model("two-stage", BETA, ETA, tw.Parameter("attention", 0, 1))
def PearceHall(trials, beta, eta, attention):
    p1 = []
    p2 = []
    value = [0.5, 0.5]
    salience = 1.0
    for t in range(len(trials.state)):
        a = trials.action1[t]
        r = trials.reward[t]
        p1.append(0.5 + 0.499 * math.tanh(beta * (value[a] - value[1 - a]) / 2))
        p2.append(0.5)
        if r >= 0:
            error = r - value[a]
            value[a] = value[a] + eta * salience * error
            salience = attention * abs(error) + (1 - attention) * salience
    return np.array(p1), np.array(p2)


@tw.loop_model("two-stage", BETA, ETA)
def Planner(trials, beta, eta):
    n = len(trials.state)
    common = trials.common_probability
    p1 = np.ones(n)
    p2 = np.ones(n)
    q = np.zeros((2, 2))
    moves = np.array([[1 - common, common], [common, 1 - common]])
    for t in range(n):
        p1[t] = softmax(beta * np.dot(moves, np.maximum(q[:, 0], q[:, 1])))[trials.action1[t]]
        s = trials.state[t]
        a = trials.action2[t]
        if trials.reward[t] >= 0:
            p2[t] = softmax(beta * q[s])[a]
            q[s, a] += eta * (trials.reward[t] - q[s, a])
    return p1, p2


@tw.loop_model("two-stage", tw.Parameter("stable", 0.5, 1), tw.Parameter("sure", 0.5, 1), tw.Parameter("power", 0, 3))
def Belief(trials, stable, sure, power):
    p1 = np.ones(len(trials.state))
    belief = 0.5
    for t in range(len(p1)):
        right = belief**power / (belief**power + (1 - belief) ** power)
        p1[t] = right if trials.action1[t] == 1 else 1 - right
        if trials.reward[t] >= 0:
            likely = sure if trials.reward[t] != trials.state[t] else 1 - sure
            belief = likely * belief / (likely * belief + (1 - likely) * (1 - belief))
        belief = min(max(stable * belief + (1 - stable) * (1 - belief), 0.01), 0.99)
    return p1, np.full(len(p1), 0.5)


@tw.loop_model("two-stage", ETA, tw.Parameter("lapse", 0, 1), tw.Parameter("margin", 0, 0.3))
def Greedy(trials, eta, lapse, margin):
    p1 = np.ones(len(trials.state))
    q = np.full(2, 0.5)
    for t in range(len(p1)):
        a = trials.action1[t]
        lead = q[a] - q[1 - a]
        if -margin < lead < margin or t == 0:
            p1[t] = 0.5
        elif lead > 0 and not margin > 1:
            p1[t] = 1 - lapse / 2
        else:
            p1[t] = lapse / 2
        if trials.reward[t] >= 0:
            q[a] += eta * (trials.reward[t] - q[a])
    return p1, np.full(len(p1), 0.5)


def update_values(values, action, reward, eta, forget):
    error = reward - values[action]
    values[action] += (eta if error >= 0 else eta / 2) * error
    if error < -0.5:
        values[1 - action] += forget * (0.5 - values[1 - action])


@tw.loop_model("two-stage", BETA, ETA, tw.Parameter("forget", 0, 1))
def Helpers(trials, beta, eta, forget):
    lead = np.zeros((2, len(trials.state)))
    q = np.zeros((3, 2))
    for t in range(lead.shape[1]):
        for stage, state_index, action in ((0, 0, trials.action1[t]), (1, 1 + trials.state[t], trials.action2[t])):
            if action >= 0:
                lead[stage, t] = q[state_index, action] - q[state_index, 1 - action]
                if trials.reward[t] >= 0:
                    update_values(q[state_index], action, trials.reward[t], eta, forget)
    p = 1 / (1 + np.exp(-beta * lead))
    return p[0], p[1]


class Agent:
    def __init__(self, eta):
        self.eta = eta
        self.values = {}
        self.mood = 0.0

    def value(self, option):
        return self.values.get(option, 0.5)

    def update_value(self, option, reward):
        error = reward + 0.2 * self.mood - self.value(option)
        self.values[option] = self.value(option) + self.eta * error
        if error > self.mood:
            self.mood += 0.3 * (error - self.mood)


@tw.loop_model("two-stage", BETA, ETA)
def Objects(trials, beta, eta):
    agent = Agent(eta)
    p = []
    for action, reward in zip(trials.action1.tolist(), trials.reward.tolist(), strict=True):
        p.append(compute_logistic(beta * (agent.value(action) - agent.value(1 - action))))
        if reward >= 0:
            agent.update_value(action, reward)
    return p, [0.5] * len(p)


STYLES = [TwoRates, FourSequences, Kalman, Counter, PearceHall, Planner, Belief, Greedy, Helpers, Objects]
