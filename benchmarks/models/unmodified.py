"""A Keras and an Equinox model, each as its library has it. Ours differs in one call of `accelerate` alone.

Their libraries draw the weights, on the CPU, because other processes are autotuning on the GPU meanwhile.
"""

import functools
import os

import equinox as eqx
import jax
import optax

import pallas_ops
from benchmarks.models import Training
from benchmarks.models.training import cross_entropy, tinted_images
from benchmarks.rows import EDITED, OURS
from pallas_ops._core.trees import PyTree


def keras_mobilenet(side: str, dtype: str, *, batch: int, size: int) -> Training:
    """The step is the one that `fit` compiles."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    def edited_call(layer: keras.layers.DepthwiseConv2D, inputs: jax.Array) -> jax.Array:
        """MobileNet's layers have no bias or activation."""
        channels = inputs.shape[-1]
        return pallas_ops.conv_general_dilated(
            inputs,
            layer.kernel.value.reshape(*layer.kernel_size, 1, channels),
            layer.strides,
            layer.padding.upper(),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=channels,
        )

    policy = keras.config.dtype_policy()
    with jax.default_device(jax.devices("cpu")[0]):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(dtype if dtype == "float32" else f"mixed_{dtype}")
        model = keras.applications.MobileNet((size, size, 3), weights=None, classifier_activation=None)
        keras.config.set_dtype_policy(policy)
        model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.optimizer.build(model.trainable_variables)
    if side == OURS:
        model.stateless_call = pallas_ops.accelerate(model.stateless_call)
    for layer in model.layers:
        if side == EDITED and isinstance(layer, keras.layers.DepthwiseConv2D):
            layer.call = functools.partial(edited_call, layer)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    no_metrics = [variable.numpy() for variable in model.metrics_variables]  # Carried on, they give a running mean.

    def step(state: PyTree, batch: PyTree) -> tuple[PyTree, jax.Array]:
        logs, (*state, _) = model.train_step((*state, no_metrics), batch)
        return state, logs["loss"]

    return Training(step, [[x.numpy() for x in group] for group in groups], tinted_images(batch, size, dtype))


class EditedConv2d(eqx.nn.Conv2d):
    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        y = pallas_ops.conv_general_dilated(x[None], self.weight, (1, 1), "SAME", feature_group_count=self.groups)
        return y[0] if self.bias is None else y[0] + self.bias


class ConvMixer(eqx.Module):
    convolutions: list[eqx.nn.Conv2d]
    norms: list[eqx.nn.BatchNorm]
    head: eqx.nn.Linear

    def __init__(self, width: int, depth: int, depthwise: type[eqx.nn.Conv2d], key: jax.Array) -> None:
        keys = iter(jax.random.split(key, 2 * depth + 2))
        self.convolutions = [eqx.nn.Conv2d(3, width, 1, key=next(keys))]
        for _ in range(depth):
            self.convolutions.append(depthwise(width, width, 9, padding="SAME", groups=width, key=next(keys)))
            self.convolutions.append(eqx.nn.Conv2d(width, width, 1, key=next(keys)))
        self.norms = [eqx.nn.BatchNorm(width, "batch", mode="batch") for _ in self.convolutions]
        self.head = eqx.nn.Linear(width, 10, key=next(keys))

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> tuple[jax.Array, eqx.nn.State]:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            y, state = norm(jax.nn.gelu(convolution(x)), state)
            x = x + y if convolution.groups > 1 else y
        return self.head(x.mean((1, 2))), state


def _loss(model: ConvMixer, state: eqx.nn.State, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, PyTree]:
    logits, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(images, state)
    return cross_entropy(logits, labels).mean(), state


def equinox_convmixer(side: str, dtype: str, *, batch: int, size: int, width: int, depth: int) -> Training:
    tx = optax.adamw(1e-4)
    loss = pallas_ops.accelerate(_loss) if side == OURS else _loss
    with jax.default_device(jax.devices("cpu")[0]):
        depthwise = EditedConv2d if side == EDITED else eqx.nn.Conv2d
        model, statistics = eqx.nn.make_with_state(ConvMixer)(width, depth, depthwise, jax.random.key(0))
        params, rest = eqx.partition(model, eqx.is_array)
        leaves, tree = jax.tree.flatten((params, statistics, tx.init(params)))

    def step(leaves: PyTree, batch: PyTree) -> tuple[PyTree, jax.Array]:
        params, statistics, moments = jax.tree.unflatten(tree, leaves)
        gradients = eqx.filter_value_and_grad(loss, has_aux=True)
        (value, statistics), grads = gradients(eqx.combine(params, rest), statistics, *batch)
        updates, moments = tx.update(grads, moments, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), statistics, moments)), value

    batches = [(images.transpose(0, 3, 1, 2).copy(), labels) for images, labels in tinted_images(batch, size, dtype)]
    return Training(step, jax.device_get(leaves), batches)
