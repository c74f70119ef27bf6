"""The papers' update rules in one process, written as plainly as possible."""

import zlib

import torch

from tests.optimizations.support import Model, sgd, weights


def gradients(model, rank, step):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(model.loss(rank, step), parameters), strict=True))


def mean(tensors):
    return torch.stack(list(tensors)).mean(0)


def train(ranks, steps, combine, optimizer=sgd, clip=None):
    """`combine(step, name, weight, each_ranks_gradient)` gives the gradient that the optimizer sees."""
    model = Model()
    optimizer = optimizer(model.parameters())
    for step in range(steps):
        local = [gradients(model, rank, step) for rank in range(ranks)]
        for name, weight in model.named_parameters():
            weight.grad = combine(step, name, weight.detach(), [each[name] for each in local])
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return weights(model)


def cast(dtype):
    return lambda step, name, weight, local: sum(each.to(dtype) / len(local) for each in local).double()


def gram_schmidt(matrix):
    columns = []
    for column in matrix.T:
        for earlier in columns:
            column = column - (column @ earlier) * earlier
        columns.append(column / column.norm())
    return torch.stack(columns, 1)


def powersgd(rank, start):
    errors, qs = {}, {}

    def combine(step, name, weight, local):
        if step < start or weight.dim() < 2 or sum(weight.shape) * rank >= weight.numel():
            return mean(local)
        if name not in qs:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            qs[name] = torch.randn(weight.shape[1], rank, generator=generator, dtype=torch.float64)
            errors[name] = [0] * len(local)
        deltas = [gradient + error for gradient, error in zip(local, errors[name], strict=True)]
        p = gram_schmidt(mean(delta @ qs[name] for delta in deltas))
        qs[name] = mean(delta.T @ p for delta in deltas)
        errors[name] = [delta - p @ p.T @ delta for delta in deltas]
        return p @ qs[name].T

    return combine


def dgc(ranks, steps, sparsity, start, warmup, nesterov=False, clip=None, lr=0.05, m=0.9, decay=0.01):
    model = Model()
    u = [{name: torch.zeros_like(each) for name, each in model.named_parameters()} for _ in range(ranks)]
    v = [{name: torch.zeros_like(each) for name, each in model.named_parameters()} for _ in range(ranks)]
    densities = torch.logspace(-2, torch.tensor(1 - sparsity).log2(), warmup + 1, base=2).tolist()
    for step in range(steps):
        density = densities[step - start] if 0 <= step - start < warmup else 1 - sparsity
        local = [gradients(model, rank, step) for rank in range(ranks)]
        for each in local if clip else []:
            factor = min(1, clip / (torch.cat([g.flatten() for g in each.values()]).norm() + 1e-6))
            each.update({name: g * factor for name, g in each.items()})
        for name, weight in model.named_parameters():
            sent = []
            for k in range(ranks):
                g = (mean(each[name] for each in local) if step < start else local[k][name]) + decay * weight.data
                u[k][name] = m * u[k][name] + g
                v[k][name] += g + m * u[k][name] if nesterov else u[k][name]
                mask = torch.ones_like(g, dtype=torch.bool)
                if step >= start and weight.dim() > 1:
                    ordered = v[k][name].abs().flatten().sort(descending=True).values
                    mask = v[k][name].abs() >= ordered[max(1, round(g.numel() * density)) - 1]
                    u[k][name] *= ~mask
                sent.append(v[k][name] * mask)
                v[k][name] *= ~mask
            weight.data -= lr * mean(sent)
    return weights(model)


def localsgd(ranks, steps, start, average_after, optimizer=sgd, history=None):
    """`history` gets the mean of the ranks' weights after each step."""
    models = [Model() for _ in range(ranks)]
    optimizers = [optimizer(model.parameters()) for model in models]
    for step in range(steps):
        local = [gradients(model, rank, step) for rank, model in enumerate(models)]
        for rank, model in enumerate(models):
            for name, weight in model.named_parameters():
                weight.grad = mean(each[name] for each in local) if step < start else local[rank][name]
            optimizers[rank].step()
        averaged = {name: mean(model.state_dict()[name] for model in models) for name in models[0].state_dict()}
        if history is not None:
            history.append(averaged)
        if step + 1 in average_after:
            for model in models:
                model.load_state_dict(averaged)
    return weights(models[0])


def layerwise(ranks, rates, rule):
    """`rule(step, rate, weight, gradient, state)` gives what is subtracted from the weight."""
    model, states = Model(), {}
    for step, rate in enumerate(rates):
        local = [gradients(model, rank, step) for rank in range(ranks)]
        for name, weight in model.named_parameters():
            weight.data -= rule(step, rate, weight.data, mean(g[name] for g in local), states.setdefault(name, {}))
    return weights(model)


def lars(eta, adapt_1d=True, m=0.9, beta=0.01):
    def rule(step, rate, w, g, state):
        local_rate = eta * w.norm() / (g.norm() + beta * w.norm()) if adapt_1d or w.dim() > 1 else 1
        state["v"] = m * state.get("v", 0) + rate * local_rate * (g + beta * w)
        return state["v"]

    return rule


def moco_v3_lars(eta, m=0.9, beta=0.01):
    def rule(step, rate, w, g, state):
        if w.dim() > 1:
            g = eta * w.norm() / (g + beta * w).norm() * (g + beta * w)
        state["v"] = m * state.get("v", 0) + g
        return rate * state["v"]

    return rule


def lamb(decay, b1=0.9, b2=0.999, eps=1e-8):
    def rule(step, rate, w, g, state):
        state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
        state["v"] = b2 * state.get("v", 0) + (1 - b2) * g**2
        r = state["m"] / (1 - b1 ** (step + 1)) / ((state["v"] / (1 - b2 ** (step + 1))).sqrt() + eps) + decay * w
        return rate * w.norm() / r.norm() * r

    return rule
