"""Products of a GGUF file's codes and 8-bit activations, against the weights that the gguf package gives."""

import gguf
import numpy as np
import pytest
import torch
from gguf_blocks import random_blocks

from heddle.core.backends.cpu.blocks.encoding import BlockEncoding
from heddle.core.backends.cpu.buffers import RowCount
from heddle.core.backends.cpu.eager import EagerKernels
from heddle.core.backends.cpu.row_ops import RowOps
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.weights.blocks import Blocks
from heddle.core.weights.formats import ggml
from heddle.core.weights.source import ready_to_pack

KINDS = [kind.name for kind, block_format in ggml.TYPES.items() if BlockEncoding.of(block_format)]
COMMON_KINDS = "Q4_K", "Q5_K", "Q6_K", "Q5_0", "MXFP4", "Q8_0"
each_kind = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in COMMON_KINDS else [pytest.mark.full]) for kind in KINDS]
)
POOL = ThreadPool(1)


def blocks_of(data, ggml_type):
    return Blocks.of(torch.from_numpy(data), ggml.TYPES[ggml_type])


def random_weights(kind, outputs=37, inputs=None):
    """A width that ends within the second unpacked chunk, and within a section if the type allows that."""
    inputs = inputs or (768 if gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 256 else 608)
    data, ggml_type, meant = random_blocks(kind, outputs, inputs)
    return blocks_of(data, ggml_type), meant.double()


def multiply(rows, parts, bias=None):
    ops = RowOps(POOL, 10)
    count = RowCount(len(rows))
    count.set(len(rows))
    x = ops.buffers.take(count, rows.shape[1])
    x.tensor().copy_(rows)
    product = ops.product(x, ops.matrix(parts, bias))
    ops.table.replay(POOL.run)
    return product.tensor().clone()


def multiply_by_choice(rows, stack, choices):
    return EagerKernels(POOL, 10, len(rows)).multiply(rows, stack, choices)


def look_up(tokens, weights, **options):
    ops = RowOps(POOL, 10)
    count = RowCount(len(tokens))
    count.set(len(tokens))
    rows = ops.look_up(ops.matrix([weights]), np.array(tokens), count, **options)
    ops.table.replay(POOL.run)
    return rows.tensor().clone()


def random_rows(count, width):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(1))


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@each_kind
def test_every_weight_has_its_value_in_a_product_and_in_a_lookup(kind):
    weights, meant = random_weights(kind)
    assert torch.allclose(multiply(torch.eye(meant.shape[1]), [weights]).T.double(), meant, atol=1e-6)

    rows = look_up([136, 100, 105, 137], weights, first=100, scale=2.0)
    assert torch.allclose(rows[:3].double(), 2 * meant[[36, 0, 5]], atol=1e-6)
    assert not rows[3].any()  # another rank has that token


@each_kind
def test_a_row_has_the_same_bits_among_few_rows_and_many(kind):
    weights, meant = random_weights(kind)
    rows, bias = random_rows(200, meant.shape[1]), torch.linspace(-1, 1, len(meant))
    many = multiply(rows, [weights], bias)
    assert error(many, rows.double() @ meant.T + bias) < 0.01
    for count in *range(1, 20), 49, 50, 67:
        assert torch.equal(multiply(rows[:count], [weights], bias), many[:count])


@each_kind
@pytest.mark.parametrize("byte", [0x00, 0x77, 0xFF])
def test_no_sum_overflows_with_extreme_codes_and_activations(kind, byte):
    data, ggml_type, _ = random_blocks(kind, 3, 256)
    block_format = ggml.TYPES[ggml_type]
    blocks = data.reshape(-1, block_format.block_bytes)
    extreme = np.full_like(blocks, byte)
    scaling = block_format.scaling
    units = slice(scaling.units_at, scaling.units_at + (1 + scaling.has_minimums) * scaling.unit_bits // 8)
    extreme[:, units] = blocks[:, units]
    if kind in ("Q4_K", "Q5_K", "Q6_K"):
        multiples = slice(192, 208) if kind == "Q6_K" else slice(4, 16)
        extreme[:, multiples] = blocks[:, multiples]
    extreme = extreme.reshape(data.shape)
    meant = torch.from_numpy(gguf.dequantize(extreme, ggml_type)).double()
    signs = torch.tensor([[1.0] * 4, [-1.0] * 4, [1, 1, -1, -1], [-1, -1, 1, 1]]).repeat(20, 64)
    for rows in signs[:4], signs:
        found = multiply(rows, [blocks_of(extreme, ggml_type)])
        assert ((found - rows.double() @ meant.T).abs() <= 1e-5 * meant.abs().sum(1) + 1e-6).all()


@pytest.mark.parametrize("kind", [kind for kind in ("Q4_K", "Q5_K", "Q6_K") if kind in KINDS])
def test_a_k_quant_errs_less_than_with_one_activation_scale_for_each_256_as_in_ggml(kind):
    weights, meant = random_weights(kind, inputs=512)
    plain = random_rows(64, 512)
    with_outliers = plain.index_fill(1, torch.tensor([7, 300]), 500)
    for rows in plain, with_outliers:
        blocks = rows.double().view(64, 2, 256)
        scales = blocks.abs().amax(2, keepdim=True) / 127
        ggmls = ((blocks / scales).round() * scales).flatten(1) @ meant.T
        exact = rows.double() @ meant.T
        assert error(multiply(rows, [weights]), exact) < error(ggmls, exact)


@pytest.mark.parametrize("factor", [32, 128, 4096])
@pytest.mark.parametrize("kind", ["Q5_0", "Q8_0", "MXFP4"])
@pytest.mark.parametrize("quantize", [None, "int16"])
def test_a_huge_activation_whose_column_is_as_small_costs_its_neighbours_nothing(factor, kind, quantize):
    floats, rows = random_rows(70, 256).flip(1), random_rows(5, 256)
    for columns in [5, 40, 41, 200], slice(192, 224):  # one of them is in a whole group that is small
        floats[:, columns] /= factor
        rows[:, columns] *= factor
    ggml_type = gguf.GGMLQuantizationType[kind]
    data = gguf.quantize(floats.numpy(), ggml_type)
    meant = torch.from_numpy(gguf.dequantize(data, ggml_type)).double()
    parts = ready_to_pack([blocks_of(data, ggml_type)], quantize, min_bits=4)
    assert error(multiply(rows, parts), rows.double() @ meant.T) < 0.007


@pytest.mark.parametrize("kinds", [("Q5_0",) * 3, ("MXFP4",) * 3, ("Q5_0", "MXFP4", "Q5_0")], ids="-".join)
def test_each_expert_has_its_own_type_bias_and_small_columns_in_a_ranks_share(kinds):
    floats, rows, biases = random_rows(3 * 40, 256).flip(1).view(3, 40, 256), random_rows(60, 256), random_rows(3, 40)
    choices = torch.arange(60) % 3
    for expert, columns in (0, [60, 255]), (2, [3, 70, 71]):
        floats[expert][:, columns] /= 16
        rows[expert::3, columns] *= 16
    types = [gguf.GGMLQuantizationType[kind] for kind in kinds]
    stored = [(gguf.quantize(matrix.numpy(), kind), kind) for matrix, kind in zip(floats, types, strict=True)]
    meant = torch.stack([torch.from_numpy(gguf.dequantize(*each)) for each in stored]).double()
    stack = RowOps(POOL, 10).matrix([blocks_of(*each)[:, 48:] for each in stored], biases.flatten(), count=3)
    found = multiply_by_choice(rows[:, 48:], stack, choices)
    expected = (meant[choices, :, 48:] @ rows[:, 48:, None].double())[..., 0] + biases[choices]
    assert error(found, expected) < 0.007
    assert torch.equal(multiply_by_choice(rows[:2, 48:], stack, choices[:2]), found[:2])


@each_kind
def test_the_panels_are_about_as_large_as_the_file(kind):
    weights, _ = random_weights(kind, 64, 2048)
    assert RowOps(POOL, 10).matrix([weights]).words.nbytes <= 1.03 * weights.data.numel()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row_and_no_other(poison):
    weights, _ = random_weights("Q4_K")
    rows = random_rows(70, 768)
    clean = multiply(rows, [weights])
    rows[3, 40] = poison
    rows[4] = 0
    found = multiply(rows, [weights])
    assert not found[3].isfinite().any()
    assert found[4].abs().max() < 1e-20
    assert torch.equal(found[5:], clean[5:])


def test_a_ranks_share_of_the_inputs_may_be_cut_within_a_block_and_shuffled():
    weights, meant = random_weights("Q4_K")
    rows = random_rows(5, 384)
    for columns in slice(384, 768), torch.arange(384).roll(128):
        assert error(multiply(rows, [weights[:, columns]]), rows.double() @ meant[:, columns].T) < 0.01
        assert error(look_up([3], weights[:, columns]), meant[3, columns]) < (1e-6 if "Q4_K" in KINDS else 1e-3)


def test_fused_parts_need_not_fill_whole_panels():
    (one, one_meant), (other, other_meant) = random_weights("Q4_K", 37), random_weights("Q4_K", 11)
    rows = random_rows(5, 768)
    assert error(multiply(rows, [one, other]), rows.double() @ torch.cat([one_meant, other_meant]).T) < 0.01


def test_int16_keeps_sixteen_bits_of_the_activations():
    weights, meant = random_weights("Q4_K")
    rows = random_rows(5, 768)
    assert error(multiply(rows, ready_to_pack([weights], "int16", min_bits=4)), rows.double() @ meant.T) < 6e-4
