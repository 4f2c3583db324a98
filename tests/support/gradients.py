"""The operations that have gradients, and how to compare them with one process."""

import math

import torch

WEIGHTS, LENGTHS = [2, 0, 1], [2, 0, 3]

# For each: the shape on a member, the call, and the same on the list of all members' tensors.
OPERATIONS = {
    "sum": ((2,), lambda group, x, **grad: group.sum({"x": x, "n": 1}, **grad)["x"], sum),
    "two": (
        (2,),
        lambda group, x, **grad: math.prod(group.sum([x, x.exp()], **grad)),
        lambda xs: sum(xs) * sum(map(torch.exp, xs)),
    ),
    "mean": ((2,), lambda group, x, **grad: group.mean(x, **grad), lambda xs: sum(xs) / len(xs)),
    "weighted": (
        (2000,),
        lambda group, x, **grad: group.mean(x, WEIGHTS[group.rank], **grad),
        lambda xs: sum(map(torch.mul, xs, WEIGHTS)) / sum(WEIGHTS[: len(xs)]),
    ),
    "cat": ((2, None), lambda group, x, **grad: group.cat(x, 1, **grad), lambda xs: torch.cat(xs, 1)),
    "stack": ((), lambda group, x, **grad: group.stack(x, **grad), torch.stack),
    "share": ((2,), lambda group, x, **grad: group.share(["a", {"x": x}], **grad)[1]["x"], lambda xs: xs[0]),
    "max": (
        (9,),
        lambda group, x, **_: group.max(x + (x.round() - x).detach()),
        lambda xs: torch.stack([x + (x.round() - x).detach() for x in xs]).amax(0),
    ),
}


def draw(seed, shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def loss_of(seed, result):
    return (result * draw(seed + 100, result.shape)).sin().sum()


def compare(group, name, grad, wrap=lambda function: function, device="cpu"):
    shape, operation, reference = OPERATIONS[name]
    members = range(group.world_size)
    inputs = [draw(it, [size or LENGTHS[it] for size in shape]).requires_grad_() for it in members]
    seeds = members if grad == "sum" else [0]
    expected = torch.autograd.grad(sum(loss_of(it, reference(inputs)) for it in seeds), inputs, materialize_grads=True)
    own = inputs[group.rank]
    result = wrap(lambda x: operation(group, x.to(device) * 1, grad=grad).mul_(1).cpu())(own)
    torch.testing.assert_close(result, reference(inputs))
    loss_of(group.rank if grad == "sum" else 0, result).backward()
    torch.testing.assert_close(torch.zeros_like(own) if own.grad is None else own.grad, expected[group.rank])


CASES = [(name, grad) for name in OPERATIONS for grad in ("sum", "local") if (name, grad) != ("max", "local")]
