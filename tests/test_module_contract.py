"""What users of PyTorch do to any module. Every public one is held to the same tests."""

import io
import pickle
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.export import Dim

import torchcrowd
from torchcrowd import Ratings, nn
from torchcrowd.features.options import AUDIO_SETS, FeatureOptions
from torchcrowd.features.sets import feature_set, frame_analysis
from torchcrowd.models.networks import Architecture, PackedNetworks

STORED = Path(__file__).parent / "stored"
RATER_MODELS = [
    name
    for name in nn.__all__
    if issubclass(getattr(nn, name), nn.RaterModel) and name != "RaterModel"
]
SAVED = sorted(path.name for path in (STORED / "v1/models").iterdir())


def noise(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def ratings(scale):
    answers = noise(12, 3).numpy()
    return Ratings.coerce(answers if scale == "continuous" else 1 * (answers > 0), scale=scale)


def waves():
    return ([noise(6000, dtype=torch.float32).cumsum(0).sin(), noise(2500, dtype=torch.float32)],)


def likelihood():
    return nn.RaterLikelihood.for_ratings(ratings("continuous"))


def prior():
    return nn.PriorGP().start_from(noise(12, 2), likelihood().estimate(ratings("continuous")))


def posterior():
    pooled = likelihood().pool(ratings("continuous"))
    return nn.PosteriorGP(prior(), noise(12, 2)).condition(noise(12, 2), pooled)


def truth():
    with torch.no_grad():
        return prior()(noise(12, 2))


def saved(name):
    if name == "voices":  # in the latest format, which also discounts a room's noise
        model = torchcrowd.load(STORED / "v3/models/voices", "cpu")
        return model, (model.measure(STORED / "v3/audio").repeat(3, 1),)
    model = torchcrowd.load(STORED / "v1/models" / name, "cpu")
    table = pd.read_csv(STORED / "v1/features.csv")
    return model, (torch.tensor(table[model.columns].to_numpy()[:6]),)


def rater_model(name):
    return getattr(nn, name)(3, 2), (ratings("nominal"),)


def audio_set(name, **options):
    return feature_set(name, FeatureOptions(rate=16000, **options)), waves()


def detector():
    network = torchcrowd.load(STORED / "detector_v1", "cpu").network
    return network, (noise(2, 40 * network.hop, dtype=torch.float32),)


PAIRS = torch.tensor([0, 1, 2, 0]), noise(4).abs(), torch.ones(4, dtype=torch.float64)
CASES = {
    "CallDetector": detector,
    "CrowdLoss": lambda: (nn.CrowdLoss(ratings("nominal")), (noise(4, 2), torch.arange(4))),
    "CrowdLoss of numbers": lambda: (
        nn.CrowdLoss(ratings("continuous")),
        (noise(4), torch.arange(4)),
    ),
    "CrowdMarginalLogLikelihood": lambda: (
        nn.CrowdMarginalLogLikelihood(likelihood(), prior()),
        (truth(), ratings("continuous")),
    ),
    "GaussianRaters": lambda: (nn.GaussianRaters(3), (ratings("continuous"),)),
    "KernelSoftmax": lambda: (nn.KernelSoftmax(noise(5, 2), 3), (noise(4, 2),)),
    "LinearSoftmax": lambda: (nn.LinearSoftmax(2, 3), (noise(4, 2),)),
    "PackedNetworks": lambda: (
        PackedNetworks([Architecture(3, 0.0, 1)], 2, 3),
        (noise(4, 2, dtype=torch.float32),),
    ),
    "PosteriorGP": lambda: (posterior(), (noise(4, 2) + 1,)),
    "PreferenceRaters": lambda: (nn.PreferenceRaters(3), PAIRS),
    "PriorGP": lambda: (prior(), (noise(4, 2),)),
    "RaterLikelihood": lambda: (likelihood(), (noise(12), ratings("continuous"))),
    "TranscriptRaters": lambda: (nn.TranscriptRaters(3), PAIRS),
    "mfcc frames": lambda: (frame_analysis(FeatureOptions(rate=16000)), waves()),
    **{name: partial(rater_model, name) for name in RATER_MODELS},
    **{name: partial(audio_set, name) for name in AUDIO_SETS if name != "encoder"},
    **{f"saved {name}": partial(saved, name) for name in SAVED},
}
ENCODERS = ["Whisper", "Wav2Vec2", "Whisper frames"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @cache
    def encoder(kind):
        transformers = pytest.importorskip("transformers")
        config = transformers.Wav2Vec2Config(
            hidden_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=8,
            conv_dim=[4] * 7,
        )
        model = transformers.Wav2Vec2Model
        if kind == "Whisper":
            config = transformers.WhisperConfig(
                d_model=8, encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=8
            )
            model = transformers.models.whisper.modeling_whisper.WhisperEncoder
        folder = tmp_path_factory.mktemp(kind)
        model(config).save_pretrained(folder)
        getattr(transformers, f"{kind}FeatureExtractor")().save_pretrained(folder)
        return str(folder)

    def build(name):
        torch.manual_seed(0)
        if name in CASES:
            return CASES[name]()
        kind, *frames = name.split()
        settings = FeatureOptions(rate=16000, encoder=encoder(kind), layer=[1, 2])
        return frame_analysis(settings) if frames else feature_set("encoder", settings), waves()

    return build


@pytest.fixture(params=[*CASES, *ENCODERS])
def name(request):
    return request.param


def moved(module):
    """With other weights than a new one has."""
    with torch.no_grad():
        for weights in module.parameters():
            weights.add_(0.05 * noise(*weights.shape).to(weights))
    return module


def flat(output):
    if isinstance(output, torch.distributions.Distribution):
        output = output.mean, output.variance
    if isinstance(output, torch.Tensor):
        return output.flatten()
    return torch.cat(list(map(flat, output.values() if isinstance(output, dict) else output)))


def assert_same(found, wanted, tolerance=1e-5):
    found, wanted = (flat(each).detach().cpu().double() for each in (found, wanted))
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)


def test_every_public_module_has_a_case():
    assert set(nn.__all__) - set(CASES) == {"RaterModel"}  # which is abstract


# Tracing is slow, and the other saved models differ only by predictors that have their own cases.
@pytest.mark.parametrize(
    "name", [name for name in [*CASES, *ENCODERS] if "saved" not in name or "voices" in name]
)
def test_it_compiles(build, name):
    module, inputs = build(name)
    wanted = moved(module)(*inputs)
    torch.compiler.reset()
    found = torch.compile(module, backend="aot_eager")(*inputs)
    assert_same(found, wanted, 1e-4)
    if flat(wanted).requires_grad:
        trained = [weights for weights in module.parameters() if weights.requires_grad]
        gradients = (
            torch.autograd.grad(flat(each).sum(), trained, materialize_grads=True)
            for each in (found, wanted)
        )
        assert_same(*gradients, 1e-3)


def test_under_autocast_only_networks_lose_digits(build, name):
    module, inputs = build(name)
    wanted = flat(moved(module)(*inputs))
    with torch.autocast("cpu", torch.bfloat16):
        found = flat(module(*inputs))
    if name in (*ENCODERS, "CallDetector", "PackedNetworks", "saved ensemble"):
        assert 0 < (found - wanted).norm() < 0.05 * wanted.norm()
    else:
        assert_same(found, wanted, 1e-12)


@pytest.mark.parametrize("name", ["mfcc", "voice", *ENCODERS])
def test_it_hears_the_waves_that_a_network_gives_under_autocast(build, name):
    module, (waves,) = build(name)
    rounded = [wave.bfloat16() for wave in waves]
    assert_same(module(rounded), module([wave.float() for wave in rounded]))


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_may_be_kept_in_half_precision(build, name):
    module, inputs = build(name)
    wanted = flat(module(*inputs))
    assert 0 < (flat(module.bfloat16()(*inputs)) - wanted).norm() < 0.05 * wanted.norm()


def test_its_hooks_fire_and_so_do_those_of_its_layers(build, name):
    module, inputs = build(name)
    parts, called = [module, *getattr(module, "layers", [])], []
    for part in parts:
        part.register_forward_hook(lambda part, *_: called.append(part))
    module(*inputs)
    assert set(called) == set(parts)


def test_it_moves_to_a_device(build, name, device):
    module, inputs = build(name)
    wanted = moved(module)(*inputs)

    def there(value):
        if isinstance(value, torch.distributions.Distribution):
            return type(value)(value.mean.to(device), value.lazy_covariance_matrix.to(device))
        return list(map(there, value)) if isinstance(value, list) else value.to(device)

    found = module.to(device)(*map(there, inputs))
    assert flat(found).device.type == device.type
    assert_same(found, wanted, 2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_it_takes_either_precision(build, name, dtype):
    module, inputs = build(name)
    wanted = moved(module)(*inputs)

    def cast(value):
        if isinstance(value, list):
            return list(map(cast, value))
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    assert_same(module.to(dtype)(*map(cast, inputs)), wanted, 2e-3)


def test_its_state_dict_and_copies_restore_it(build, name):
    module, inputs = build(name)
    wanted = moved(module)(*inputs)
    other = build(name)[0]
    with torch.no_grad():
        other(*inputs)  # whatever it keeps from this must not outlive the new state
    other.load_state_dict(module.state_dict())
    for copy in other, deepcopy(module), pickle.loads(pickle.dumps(module)):
        with torch.no_grad():
            assert_same(copy(*inputs), wanted)


@pytest.mark.parametrize("name", ["blend", "continuous", "ensemble", "traits"])
def test_a_loaded_model_still_predicts_once_moved(name, device):
    model = torchcrowd.load(STORED / "v1/models" / name, "cpu")
    wanted = model.predict(features=STORED / "v1/features.csv")
    found = model.to(device, torch.float32).predict(features=STORED / "v1/features.csv")
    pd.testing.assert_frame_equal(
        found.select_dtypes("float"), wanted.select_dtypes("float"), check_dtype=False, atol=2e-3
    )


@pytest.mark.parametrize("name", ["CallDetector", *(f"saved {name}" for name in SAVED)])
def test_a_loaded_model_exports_for_inputs_of_any_size(build, name):
    module, (x,) = build(name)
    module.train(name == "saved traits")  # which makes a GP drop the factor that it kept
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} if name == "CallDetector" else {0: Dim.DYNAMIC}
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=(sizes,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    larger = x.flip(0).repeat(2, 3 if name == "CallDetector" else 1)
    for other in larger, larger[:1]:
        assert_same(program(other), module(other), 1e-4)
