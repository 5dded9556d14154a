"""Models whose buffers are more than statistics, as a rank holds them, and what their mean is."""

import functools

import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune


def close(found, expected, atol=1e-6):
    torch.testing.assert_close(found, expected, atol=atol, rtol=0)


def mean_of(models, name):
    return torch.stack([model.state_dict()[name] for model in models]).mean(0)


def evaluated(model):
    return model.eval()(torch.linspace(-1, 1, 8).view(2, 4)).detach()


def linear(rank):
    torch.manual_seed(rank)
    return nn.Linear(4, 4)


def spectral(normalize, rank):
    layer = normalize(linear(rank))
    layer(torch.ones(4))
    for vector in layer.buffers():
        vector *= (-1) ** rank
    return layer


def after_weight_norm(layer):
    return parametrizations.spectral_norm(parametrizations.weight_norm(layer))


def has_norm_1(mean, models):
    evaluated(mean)
    close(torch.linalg.matrix_norm(mean.weight, 2).item(), 1.0, atol=1e-4)


def is_orthogonal(mean, models):
    close(mean.weight @ mean.weight.T, torch.eye(4), atol=1e-5)


def pruned(rank):
    layer = prune.random_unstructured(linear(rank), "weight", 0.5)
    layer.register_buffer("channel_order", torch.randperm(9))
    layer.register_buffer("chosen", torch.arange(3) == rank)
    layer.register_buffer("cache", torch.ones(1 + rank), persistent=False)
    return layer


def has_the_first_masks(mean, models):
    for name in ("weight_mask", "channel_order", "chosen"):
        assert torch.equal(getattr(mean, name), getattr(models[0], name))
    close(mean.weight_orig.data, mean_of(models, "weight_orig"))


def quantized(version, rank):
    """Rank 0 has seen no data."""
    model = nn.Sequential(quantization.QuantStub(), linear(rank))
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    quantization.prepare_qat(model, inplace=True)
    if rank:
        model(torch.randn(16, 4) + 2 * rank)
    return model.apply(quantization.disable_observer)


def covers_all_ranges(mean, models):
    for name, module in mean.named_modules():
        if isinstance(module, quantization.FakeQuantize):
            seen = [model.get_submodule(name).activation_post_process for model in models[1:]]
            observer = module.activation_post_process
            close(observer.min_val, torch.stack([one.min_val for one in seen]).amin(0), atol=0)
            close(observer.max_val, torch.stack([one.max_val for one in seen]).amax(0), atol=0)
            close(module.scale, observer.calculate_qparams()[0], atol=0)
            assert module.zero_point.tolist() == observer.calculate_qparams()[1].tolist()


def samples(rank):
    return torch.linspace(rank, 2 * rank, 1000 * rank)


def histogram(rank):
    observer = quantization.HistogramObserver(bins=64)
    observer(samples(rank))
    return observer


def counts_all_samples(mean, models):
    everything = torch.cat([samples(rank) for rank in range(len(models))])
    assert (mean.min_val, mean.max_val) == (everything.min(), everything.max())
    # A rank's bin moves as a whole, and holds 32 samples at most.
    close(len(models) * mean.histogram.cumsum(0), everything.histc(64).cumsum(0), atol=32)


def sharing(rank):
    model = nn.Sequential(linear(rank), nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[1].weight.data = model[0].weight.data.t()
    model[1].bias.data = model[0].weight.data[1]
    model.register_buffer("corner", model[0].weight.data[:2, :2])
    model.register_buffer("running_limit", torch.tensor(torch.inf if rank == 0 else 1.0))
    model(torch.randn(8, 4) + rank)
    return model


def still_shares(mean, models):
    for name in ("0.weight", "1.weight", "1.bias", "corner", "running_limit"):
        close(mean.state_dict()[name], mean_of(models, name))
    assert mean[1].weight.data_ptr() == mean[0].weight.data_ptr() == mean.corner.data_ptr()


MODELS = {
    "spectral norm": (functools.partial(spectral, parametrizations.spectral_norm), has_norm_1),
    "spectral norm by a hook": (functools.partial(spectral, nn.utils.spectral_norm), has_norm_1),
    "spectral norm in a chain": (functools.partial(spectral, after_weight_norm), has_norm_1),
    "orthogonal": (lambda rank: parametrizations.orthogonal(linear(rank)), is_orthogonal),
    "pruned": (pruned, has_the_first_masks),
    "quantized": (functools.partial(quantized, 0), covers_all_ranges),
    "quantized, fused": (functools.partial(quantized, 1), covers_all_ranges),
    "histogram": (histogram, counts_all_samples),
    "shared memory": (sharing, still_shares),
}
