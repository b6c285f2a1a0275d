"""The formats of ready-made checkpoints."""

from pdengine.quant.formats.awq import Awq
from pdengine.quant.formats.base import Format
from pdengine.quant.formats.compressed_tensors import CompressedTensors
from pdengine.quant.formats.fp8 import Fp8
from pdengine.quant.formats.gptq import Gptq
from pdengine.quant.formats.modelopt import ModelOpt

FORMATS: tuple[type[Format], ...] = (Fp8, Awq, Gptq, CompressedTensors, ModelOpt)
