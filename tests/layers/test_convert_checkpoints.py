"""`*_from_torch` on state dicts as PyTorch's wrappers, pruning, parametrizations and quantization leave them."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import convert
from tests.layers.libraries import FEATURES, HIDDEN
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close, assert_same_bits

torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")
nn, utils = torch.nn, torch.nn.utils
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")

NAMES = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
FOLDED = {
    "pruned": lambda module, name: prune.l1_unstructured(module, name, 0.5),
    "old norm": utils.weight_norm,
    "old norm of the whole": lambda module, name: utils.weight_norm(module, name, None),
    "norm": utils.parametrizations.weight_norm,
    "norm of columns": lambda module, name: utils.parametrizations.weight_norm(module, name, int("weight" in name)),
}


@pytest.fixture
def gru():
    torch.manual_seed(0)
    return nn.GRU(FEATURES, HIDDEN)


def assert_has_the_weights(weights, module, suffix="_l0", bound=EXACT_FLOAT32):
    want = [getattr(module, name + suffix).detach().float().numpy().T for name in NAMES]
    assert_close(list(weights.values()), want, bound)


@pytest.mark.parametrize("names", [NAMES, NAMES[2:]], ids=["all", "biases"])
@pytest.mark.parametrize("suffix", ["", "_l0", "_l1_reverse"])
@pytest.mark.parametrize("kind", FOLDED)
def test_pruning_and_weight_norm_are_applied(kind, suffix, names):
    torch.manual_seed(0)
    module = nn.GRU(FEATURES, HIDDEN, 11, bidirectional=True) if suffix else nn.GRUCell(FEATURES, HIDDEN)
    for name in names:
        FOLDED[kind](module, name + suffix)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.uniform_(-1, 1)
        module(torch.zeros(1, FEATURES))  # Hooks recompute the weights.
    state = nn.ModuleDict({"rnn": module}).state_dict()
    later = suffix == "_l1_reverse"
    weights = convert.gru_from_torch(state, layer=int(later), reverse=later, prefix="rnn.")
    assert_has_the_weights(weights, module, suffix)


@pytest.mark.parametrize("kind", ["pruned", "norm"])
def test_bfloat16_stays_bfloat16(gru, kind):
    FOLDED[kind](gru.bfloat16(), "weight_hh_l0")
    with jax.numpy_dtype_promotion("strict"):
        weights = convert.gru_from_torch(gru.state_dict())
    assert weights["recurrent_kernel"].dtype == jnp.bfloat16
    assert_has_the_weights(weights, gru, bound=BOUNDS["bfloat16"])


class RankOne(nn.Module):
    def forward(self, column, row):
        return column @ row

    def right_inverse(self, weight):
        return weight[:, :1].clone(), weight[:1].clone()


@pytest.mark.parametrize(
    ("apply", "cause"),
    [
        (utils.spectral_norm, "spectral norm"),
        (utils.parametrizations.spectral_norm, "spectral norm"),
        (utils.parametrizations.orthogonal, "parametrization"),
        (lambda *place: utils.parametrize.register_parametrization(*place, nn.Tanh()), "parametrization"),
        (lambda *place: utils.parametrize.register_parametrization(*place, RankOne()), "parametrization"),
        (lambda module, name: prune.identity(utils.weight_norm(module, name), name + "_v"), "parametrization"),
    ],
)
def test_other_parametrizations_are_refused_and_the_remedy_works(apply, cause):
    gru = nn.GRU(FEATURES, HIDDEN, bidirectional=True).eval()
    apply(gru, name := "weight_hh_l0")
    gru.eval()(torch.zeros(1, FEATURES))
    state = gru.state_dict()
    with pytest.raises(ValueError, match=rf"stores '{name}' as \[.*{name}.*\]: a {cause}"):
        convert.gru_from_torch(state)
    assert_has_the_weights(convert.gru_from_torch(state, reverse=True), gru, "_l0_reverse")
    assert_has_the_weights(convert.gru_from_torch(state | {name: gru.weight_hh_l0}), gru)


def test_pruned_parameters_without_their_masks_are_refused(gru):
    for name in NAMES[2:]:
        FOLDED["pruned"](gru, name + "_l0")
    with pytest.raises(ValueError, match=r"bias_ih_l0_orig.*without its mask"):
        convert.gru_from_torch(dict(gru.named_parameters()))


@pytest.mark.parametrize("key", ["weight_hh_l0_raw", "weight_hh_l0_scale", "weight_hh_l0_mask", "weight_hh_l0.lora"])
def test_no_key_of_the_layer_is_ignored(gru, key):
    with pytest.raises(ValueError, match=key):
        convert.gru_from_torch(gru.state_dict() | {key: torch.zeros(12, HIDDEN)})


def with_weight_dropout(state, wrapper, inner, name, *, keeps_copy=True):
    """`state` as a wrapper at the prefix `wrapper` saves it, after a training step of its attribute `inner`."""
    saved = {f"{wrapper}{inner}{key}": x for key, x in state.items() if key != name}
    if keeps_copy:
        saved[f"{wrapper}{inner}{name}"] = nn.functional.dropout(state[name], 0.5)
    return saved | {f"{wrapper}{name}_raw": state[name]}


@pytest.mark.parametrize("keeps_copy", [True, False])
@pytest.mark.parametrize("wrapper", ["", "rnn.", "module.0.rnns.1."])
def test_fastai_s_trained_matrix_is_taken(wrapper, keeps_copy):
    torch.manual_seed(0)
    lstm = nn.LSTM(FEATURES, HIDDEN, 2)
    state = with_weight_dropout(lstm.state_dict(), wrapper, "module.", "weight_hh_l1", keeps_copy=keeps_copy)
    state["other.weight_hh_l0_raw"] = torch.zeros(1)
    for layer in range(2):
        weights = convert.lstm_from_torch(state, layer=layer, prefix=f"{wrapper}module.")
        assert_has_the_weights(weights, lstm, f"_l{layer}", bound=0)


@pytest.mark.parametrize("inner", ["gru.", "module.module."])
def test_what_another_wrapper_keeps_of_a_weight_is_named(gru, inner):
    state = with_weight_dropout(gru.state_dict(), "rnn.", inner, "weight_hh_l0")
    with pytest.raises(ValueError, match=re.escape("'rnn.weight_hh_l0_raw'")):
        convert.gru_from_torch(state, prefix=f"rnn.{inner}")


def test_a_layer_inside_a_pruned_layer_is_its_own(gru):
    outer = nn.GRU(FEATURES, HIDDEN)
    outer.inner = gru
    FOLDED["pruned"](outer, "weight_hh_l0")
    assert_has_the_weights(convert.gru_from_torch(outer.state_dict(), prefix="inner."), gru)


def test_keys_that_change_nothing_are_accepted(gru):
    others = {"weight_hh_l0_mask": torch.ones(12, HIDDEN, dtype=bool), "start": 0, "head.weight_ih_l0_g": 0, 3: 0}
    assert_has_the_weights(convert.gru_from_torch(gru.state_dict() | others), gru)


def test_a_projection_is_named():
    with pytest.raises(ValueError, match=r"weight_hr_l0.*proj_size"):
        convert.lstm_from_torch(nn.LSTM(FEATURES, HIDDEN, proj_size=3).state_dict())


@pytest.mark.parametrize(("kind", "suffix"), [(nn.LSTM, "_l0"), (nn.LSTMCell, "")])
def test_a_saved_lstm_that_was_pruned_normed_and_wrapped(kind, suffix, tmp_path):
    lstm = kind(FEATURES, HIDDEN)
    FOLDED["pruned"](lstm, "bias_hh" + suffix)
    FOLDED["norm"](lstm, "weight_hh" + suffix)
    torch.save({"epoch": 3, "model": nn.DataParallel(lstm).state_dict()}, tmp_path / "model.pt")
    checkpoint = torch.load(tmp_path / "model.pt")
    with pytest.raises(ValueError, match=re.escape("pass state_dict['model']")):
        convert.lstm_from_torch(checkpoint)
    assert_has_the_weights(convert.lstm_from_torch(checkpoint["model"], prefix="module."), lstm.cpu(), suffix)


@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        (nn.DataParallel, "module."),
        (lambda gru: nn.ModuleDict({"_orig_mod": gru}), "_orig_mod."),  # torch.compile, without its slow import
        (lambda gru: nn.ModuleDict({"model": nn.DataParallel(nn.Sequential(gru))}), "model.module.0."),
    ],
)
def test_a_wrapper_s_prefix_is_named(gru, wrap, prefix):
    state = wrap(gru).state_dict()
    with pytest.raises(ValueError, match=re.escape(f"under prefix={prefix!r}")):
        convert.gru_from_torch(state)
    assert_has_the_weights(convert.gru_from_torch(state, prefix=prefix), gru.cpu())


def test_a_whole_checkpoint_points_at_its_state_dicts(gru):
    state = gru.state_dict()
    checkpoint = {"epoch": 3, "state_dict": state, "optimizer": {"state": {0: {}}}, "ema": {"model": state}}
    with pytest.raises(ValueError, match=re.escape("pass state_dict['state_dict'] or state_dict['ema']['model'].")):
        convert.gru_from_torch(checkpoint)
    with pytest.raises(ValueError, match=r"first keys are \['model'\]"):
        convert.gru_from_torch({"model": gru})


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell])
def test_dynamic_quantization_is_named(kind):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(kind(FEATURES, HIDDEN)), {kind})
    for prefix in ("", "0."):
        with pytest.raises(ValueError, match="packed by dynamic quantization"):
            convert.gru_from_torch(model.state_dict(), prefix=prefix)


@pytest.mark.parametrize(
    "store",
    [
        lambda x: torch.quantize_per_tensor(x, 1 / 16, 3, torch.qint8),
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr() if x.ndim == 2 else x,
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.tolist(),
        nn.Parameter,
    ],
    ids=["quantized", "sparse", "csr", "float8", "lists", "parameters"],
)
def test_kinds_of_tensor(gru, store):
    state = {key: (x * 16).round() / 16 for key, x in gru.state_dict().items()}  # which every kind holds exactly
    weights = convert.gru_from_torch({key: store(x) for key, x in state.items()})
    assert_close(weights, convert.gru_from_torch(state), 0)


def test_tensors_with_no_values_are_named(gru):
    with pytest.raises(TypeError, match=r"weight_ih_l0.*UninitializedParameter"):
        convert.gru_from_torch(gru.state_dict() | {"weight_ih_l0": nn.UninitializedParameter()})
    with pytest.raises(ValueError, match=r"weight_ih_l0.*meta tensor"):
        convert.gru_from_torch(gru.to("meta").state_dict())


def test_hdf5_file(gru, tmp_path):
    FOLDED["pruned"](gru, "weight_hh_l0")
    with pytest.importorskip("h5py").File(tmp_path / "model.h5", "w") as file:
        file.update({f"model/{key}": x.numpy() for key, x in gru.state_dict().items()})
        weights = convert.gru_from_torch(file["model"])
        with pytest.raises(ValueError, match=r"pass state_dict\['model'\]"):
            convert.gru_from_torch(file)
    assert_has_the_weights(weights, gru)


def test_arrays_that_share_a_tensor_s_memory_are_copied(gru):
    state = {key: x.numpy() for key, x in gru.state_dict().items()}
    weights = convert.gru_from_torch(state)
    want = [np.array(x.T) for x in state.values()]
    for x in state.values():
        x[...] = 0
    assert_same_bits(list(weights.values()), want)


def test_keras_variables_that_hold_tensors():
    """A stand-in for Keras's PyTorch backend, since a process has only one backend."""
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((FEATURES, 12), (HIDDEN, 12), (2, 12))]
    weights = convert.gru_from_keras([types.SimpleNamespace(value=x) for x in tensors])
    assert_same_bits(weights, convert.gru_from_keras([x.detach().numpy() for x in tensors]))
