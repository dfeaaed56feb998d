"""Writes OpenVINO IR without OpenVINO, for machines that have only PyTorch."""

from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np

TYPES = {"float16": "f16", "float32": "f32", "int32": "i32", "int64": "i64", "bool": "boolean"}


class Port(NamedTuple):
    layer: int
    number: int


# Python's integers become i64 constants, and an f16 array a constant with its conversion to f32.
Operand = Port | np.ndarray | int | list[int]


class IrWriter:
    def __init__(self) -> None:
        self.net = Element("net", name="model", version="11")
        self.layers = SubElement(self.net, "layers")
        self.edges = SubElement(self.net, "edges")
        self.weights = bytearray()

    def op(self, kind: str, *operands: Operand, outputs: int = 1, names: str = "", **attributes: object) -> Port:
        """`kind` is a type and its operation set, such as "Add-1". It gives the last output."""
        inputs = [operand if isinstance(operand, Port) else self.constant(operand) for operand in operands]
        number = len(self.layers)
        kind, version = kind.split("-")
        name = names or f"{kind}_{number}"
        layer = SubElement(self.layers, "layer", id=str(number), name=name, type=kind, version=f"opset{version}")
        SubElement(layer, "data", {key: str(value) for key, value in attributes.items()})
        ports = SubElement(layer, "input")
        for port, source in enumerate(inputs):
            SubElement(ports, "port", id=str(port))
            ends = {"from-layer": source.layer, "from-port": source.number, "to-layer": number, "to-port": port}
            SubElement(self.edges, "edge", {key: str(value) for key, value in ends.items()})
        ports = SubElement(layer, "output")
        for port in range(len(inputs), len(inputs) + outputs):
            SubElement(ports, "port", {"id": str(port), **({"names": names} if names else {})})
        return Port(number, len(inputs) + outputs - 1)

    def constant(self, value: np.ndarray | int | list[int]) -> Port:
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        offset = len(self.weights)
        self.weights += array.tobytes()
        shape = ",".join(map(str, array.shape))
        port = self.op("Const-1", element_type=TYPES[array.dtype.name], shape=shape, offset=offset, size=array.nbytes)
        return self.convert(port, "f32") if array.dtype == np.float16 else port

    def convert(self, x: Port, element_type: str) -> Port:
        return self.op("Convert-1", x, destination_type=element_type)

    def parameter(self, name: str, element_type: str, shape: str) -> Port:
        return self.op("Parameter-1", names=name, element_type=element_type, shape=shape)

    def save(self, result: Port, folder: Path) -> None:
        self.op("Result-1", result, outputs=0)
        folder.mkdir(parents=True)
        ElementTree(self.net).write(folder / "openvino_model.xml")
        (folder / "openvino_model.bin").write_bytes(self.weights)
