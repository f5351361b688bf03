import torch

from ratoon.backends.torch.learner import make_optimizer


def test_muon_steps_as_pytorchs_own_does():
    shapes = [(4, 30), (4, 30), (20, 4)]
    ours, stock = ([torch.nn.Parameter(torch.ones(shape)) for shape in shapes] for _ in range(2))
    optimizers = [
        make_optimizer("muon", ours),
        torch.optim.Muon(stock, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    generator = torch.Generator().manual_seed(0)

    for _ in range(3):
        for mine, theirs in zip(ours, stock, strict=True):
            mine.grad = torch.randn(mine.shape, generator=generator)
            theirs.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0].update(lr=0.1, weight_decay=0.5)
            optimizer.step()

    assert ours[0].std() > 0.03
    torch.testing.assert_close(ours, stock, atol=5e-3, rtol=0)
