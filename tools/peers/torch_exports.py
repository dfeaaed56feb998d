"""Spells Transformers' ResNet, ViT and BERT as IR, operation for operation as optimum-intel 2.2 exports them in f16."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from ir_writer import IrWriter, Operand, Port
from torch.nn import Module
from transformers import PretrainedConfig


def half(tensor: torch.Tensor, *shape: int) -> np.ndarray:
    array: np.ndarray = tensor.detach().half().cpu().numpy()
    return array.reshape(shape) if shape else array


def modules_of(model: Module, kind: type) -> Iterator[Module]:
    """By type and order, since their names change between releases of Transformers."""
    return (module for module in model.modules() if isinstance(module, kind))


def window(module: Module) -> dict[str, Any]:
    def text(sizes: int | tuple[int, int]) -> str:
        return "{},{}".format(*((sizes, sizes) if isinstance(sizes, int) else sizes))

    padding = text(module.padding)
    return {"strides": text(module.stride), "dilations": "1,1", "pads_begin": padding, "pads_end": padding}


def reshape(ir: IrWriter, x: Port, pattern: Operand, special_zero: bool = True) -> Port:
    return ir.op("Reshape-1", x, pattern, special_zero=str(special_zero).lower())


def convolution(ir: IrWriter, x: Port, module: Module, filters: torch.Tensor, bias: torch.Tensor) -> Port:
    return ir.op("Add-1", ir.op("Convolution-1", x, half(filters), **window(module)), half(bias, 1, -1, 1, 1))


def linear(ir: IrWriter, x: Port, module: Module, rank: int = 3) -> Port:
    product = ir.op("MatMul-1", x, half(module.weight), transpose_a="false", transpose_b="true")
    return ir.op("Add-1", product, half(module.bias, *[1] * (rank - 1), -1))


def layer_norm(ir: IrWriter, x: Port, module: Module) -> Port:
    x = ir.op("MVN-6", x, [-1], eps=module.eps, normalize_variance="true", eps_mode="INSIDE_SQRT")
    return ir.op("Add-1", ir.op("Multiply-1", x, half(module.weight, 1, 1, -1)), half(module.bias, 1, 1, -1))


def attention(
    ir: IrWriter, x: Port, linears: Iterator[Module], config: PretrainedConfig, mask: Operand, tokens: int = 0
) -> Port:
    heads, width = config.num_attention_heads, config.hidden_size
    split = [reshape(ir, linear(ir, x, next(linears)), [0, tokens, heads, width // heads]) for _ in "qkv"]
    qkv = [ir.op("Transpose-1", part, [0, 2, 1, 3]) for part in split]
    scale = np.array((width // heads) ** -0.5, np.float16)
    x = ir.op("ScaledDotProductAttention-13", *qkv, mask, scale, causal="false")
    return linear(ir, reshape(ir, ir.op("Transpose-1", x, [0, 2, 1, 3]), [0, tokens, width]), next(linears))


def mlp(ir: IrWriter, x: Port, linears: Iterator[Module]) -> Port:
    return linear(ir, ir.op("Gelu-7", linear(ir, x, next(linears)), approximation_mode="ERF"), next(linears))


def write_resnet(ir: IrWriter, model: Module) -> Port:
    def normalised(x: Port, layer: Module) -> Port:
        norm = layer.normalization
        factor = norm.weight / (norm.running_var + norm.eps).sqrt()
        filters = layer.convolution.weight * factor[:, None, None, None]
        return convolution(ir, x, layer.convolution, filters, norm.bias - norm.running_mean * factor)

    stem = model.resnet.embedder
    x = ir.op("ReLU-1", normalised(ir.parameter("pixel_values", "f32", "?,3,?,?"), stem.embedder))
    indices = ir.op("MaxPool-14", x, outputs=2, kernel="3,3", index_element_type="i64", axis=2, **window(stem.pooler))
    x = Port(indices.layer, indices.number - 1)
    for block in (block for stage in model.resnet.encoder.stages for block in stage.layers):
        y = x
        for layer in block.layer[:-1]:
            y = ir.op("ReLU-1", normalised(y, layer))
        y = normalised(y, block.layer[-1])
        x = x if isinstance(block.shortcut, torch.nn.Identity) else normalised(x, block.shortcut)
        x = ir.op("ReLU-1", ir.op("Add-1", y, x))
    head = next(modules_of(model, torch.nn.Linear))
    return linear(ir, reshape(ir, ir.op("ReduceMean-1", x, [2, 3], keep_dims="true"), [-1, head.in_features]), head, 2)


def write_vit(ir: IrWriter, model: Module) -> Port:
    linears, norms = modules_of(model, torch.nn.Linear), modules_of(model, torch.nn.LayerNorm)
    patches, embeddings = next(modules_of(model, torch.nn.Conv2d)), model.vit.embeddings
    x = convolution(ir, ir.parameter("pixel_values", "f32", "?,3,?,?"), patches, patches.weight, patches.bias)
    sizes = ir.op("Concat-1", ir.op("Gather-8", ir.op("ShapeOf-3", x), [0], 0), [1], [1], axis=0)
    first = ir.op("Broadcast-3", half(embeddings.cls_token), sizes, mode="bidirectional")
    x = ir.op("Transpose-1", reshape(ir, x, [0, model.config.hidden_size, -1]), [0, 2, 1])
    x = ir.op("Add-1", ir.op("Concat-1", first, x, axis=1), half(embeddings.position_embeddings))
    no_mask, tokens = np.zeros((), np.float16), embeddings.position_embeddings.shape[1]
    for _ in range(model.config.num_hidden_layers):
        x = ir.op("Add-1", attention(ir, layer_norm(ir, x, next(norms)), linears, model.config, no_mask, tokens), x)
        x = ir.op("Add-1", mlp(ir, layer_norm(ir, x, next(norms)), linears), x)
    return linear(ir, ir.op("Gather-8", layer_norm(ir, x, next(norms)), 0, 1), next(linears), 2)


def padding_mask(ir: IrWriter, attention_mask: Port, sizes: Port, length: Port, x: Port) -> Port:
    """[batch, 1, tokens, tokens], by way of the index arithmetic that Transformers 5 builds every mask with."""

    def positions(count: Port, *axes: int) -> Port:
        result = ir.op("Range-4", 0, count, 1, output_type="i64")
        for axis in axes:
            result = ir.op("Unsqueeze-1", result, axis)
        return result

    batch, queries = ir.op("Gather-8", sizes, 0, 0), ir.op("Gather-8", ir.op("ShapeOf-3", x), 1, 0)
    every = ir.op("GreaterEqual-1", positions(queries, 0, 1, 3), np.zeros((1, 1, 1, 1), np.int64))
    sizes = ir.convert(sizes, "i32")
    count = ir.op("Concat-1", ir.op("ReduceProd-1", sizes, 0, keep_dims="true"), np.array([-1], np.int32), axis=0)
    row_length = ir.op("Split-1", sizes, 0, outputs=2, num_splits=2)
    rows = ir.op("Multiply-1", ir.convert(positions(batch, 1, 2, 3), "i32"), row_length)
    index = ir.op("Add-1", ir.convert(positions(ir.op("Squeeze-1", length), 0, 1, 2), "i32"), rows)
    seen = ir.op("Gather-8", reshape(ir, ir.convert(attention_mask, "boolean"), count), index, 0)
    seen = reshape(ir, reshape(ir, seen, [-1], False), ir.op("ShapeOf-3", index, output_type="i32"), False)
    mask = ir.op("BitwiseAnd-13", ir.op("BitwiseAnd-13", np.array(True), every), seen)
    shape = ir.op("Concat-1", reshape(ir, batch, [1], False), [1], reshape(ir, queries, [1], False), length, axis=0)
    return ir.op("Broadcast-3", mask, shape, mode="bidirectional")


def write_bert(ir: IrWriter, model: Module) -> Port:
    def rows(table: Module, indices: Port) -> Port:
        return ir.op("Gather-8", half(table.weight), ir.convert(indices, "i32"), 0)

    linears, norms = modules_of(model, torch.nn.Linear), modules_of(model, torch.nn.LayerNorm)
    ids, seen, types = (ir.parameter(name, "i64", "?,?") for name in ("input_ids", "attention_mask", "token_type_ids"))
    tables, sizes = model.embeddings, ir.op("ShapeOf-3", ids)
    length = ir.op("Gather-8", sizes, [1], 0)
    positions = ir.op("Slice-8", np.arange(model.config.max_position_embeddings)[None], [0], length, [1], [1])
    x = ir.op("Add-1", rows(tables.word_embeddings, ids), rows(tables.token_type_embeddings, types))
    x = layer_norm(ir, ir.op("Add-1", x, rows(tables.position_embeddings, positions)), next(norms))
    mask = padding_mask(ir, seen, sizes, length, x)
    for _ in range(model.config.num_hidden_layers):
        x = layer_norm(ir, ir.op("Add-1", attention(ir, x, linears, model.config, mask), x), next(norms))
        x = layer_norm(ir, ir.op("Add-1", mlp(ir, x, linears), x), next(norms))
    return x
