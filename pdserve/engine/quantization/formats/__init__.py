"""The formats of ready-made checkpoints."""

from pdserve.engine.quantization.formats.awq import Awq
from pdserve.engine.quantization.formats.base import Format
from pdserve.engine.quantization.formats.compressed_tensors import CompressedTensors
from pdserve.engine.quantization.formats.fp8 import Fp8
from pdserve.engine.quantization.formats.gptq import Gptq
from pdserve.engine.quantization.formats.modelopt import ModelOpt

FORMATS: tuple[type[Format], ...] = (Fp8, Awq, Gptq, CompressedTensors, ModelOpt)
