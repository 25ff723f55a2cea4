"""A fake TensorRT for a machine with no GPU, in which ONNX Runtime does the arithmetic.

It has the real enums and signatures. A fake answers only to names that the real class has, and to
arguments that one of the signatures in the real docstring accepts.
"""

import ctypes
import re
import subprocess
from functools import cache
from inspect import Parameter, Signature
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np

_SYMBOLS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
    createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry
    getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"""
_PLAIN_TYPES = {"str": str, "bool": bool, "SupportsInt": int, "Buffer": bytes, "tuple": tuple}
builds = []  # (the ONNX file, the timing cache that the build started from)


@cache
def real():
    """Import the real bindings, over empty libraries."""
    source = "".join(f"void* {name}(void) {{ return 0; }}" for name in _SYMBOLS.split())
    with TemporaryDirectory() as folder:
        for name in ("libnvinfer.so.11", "libnvinfer_plugin.so.11", "libnvonnxparser.so.11"):
            command = ["cc", "-shared", "-xc", "-", f"-Wl,-soname,{name}", "-o", f"{folder}/{name}"]
            subprocess.run(command, input=source.encode(), check=True)
            ctypes.CDLL(f"{folder}/{name}")
        import tensorrt_bindings
    return tensorrt_bindings


def _check_call(owner, method, arguments, keywords):
    """Raise `TypeError` unless one of a real method's overloads takes these arguments."""
    for signature in _signatures(owner, method):
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError:
            continue
        parameters = signature.parameters
        if all(_is_a(value, parameters[name].annotation) for name, value in given.items()):
            return
    raise TypeError(f"{owner.__name__}.{method} does not take {arguments} {keywords}")


def _signatures(owner, method):
    """Yield the overloads in a real method's docstring. Their annotations are bare type names."""
    docstring = getattr(owner, method).__doc__
    for listed in re.findall(rf"{method}\(self: [\w.]+(.*)\) ->", docstring):
        parameters = []
        for name, annotation, has_default in re.findall(r", (\w+): ([\w.:]+)( =)?", listed):
            parameter = Parameter(
                name,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=None if has_default else Parameter.empty,
                annotation=re.split("[.:]", annotation)[-1],
            )
            parameters.append(parameter)
        yield Signature(parameters)


def _is_a(value, kind):
    if kind == "Dims":
        return isinstance(value, tuple)
    if kind in _PLAIN_TYPES:
        return isinstance(value, _PLAIN_TYPES[kind])
    return kind in [base.__name__ for base in type(value).__mro__]


class Fake:
    """The base of the fakes, each of which is named as the real class that it imitates."""

    def __init__(self, *arguments, **keywords):
        _check_call(getattr(real(), type(self).__name__), "__init__", arguments, keywords)
        self._arguments = arguments

    @classmethod
    def _of(cls, **state):
        """Make an object that the real library would return, and that has no constructor."""
        made = object.__new__(cls)
        made.__dict__.update(state)
        return made

    def __getattribute__(self, name):
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        owner = getattr(real(), type(self).__name__)
        is_property = isinstance(getattr(owner, name), property)
        value = object.__getattribute__(self, name)

        def call(*arguments, **keywords):
            _check_call(owner, name, arguments, keywords)
            return value(*arguments, **keywords)

        return value if is_property else call


def _session(path):
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def _type(tensor):
    """Return TensorRT's type for an ONNX Runtime tensor, whose own is such as "tensor(uint8)"."""
    name = tensor.type.removeprefix("tensor(").removesuffix(")")
    return getattr(real(), name.replace("float", "float32"))


class Builder(Fake):
    def create_network(self, flags):
        return INetworkDefinition._of()

    def create_builder_config(self):
        return IBuilderConfig._of()

    def create_optimization_profile(self):
        return IOptimizationProfile._of()

    def build_serialized_network(self, network, config):
        builds.append((network._path, config._cache._data))
        config._cache._data = b"timings"
        # An engine is its largest batch size and the path of its ONNX file.
        return f"{config._profile._largest[0]} {network._path}".encode()


class INetworkDefinition(Fake):
    def get_input(self, index):
        tensor = self._session.get_inputs()[index]
        shape = real().Dims([size if isinstance(size, int) else -1 for size in tensor.shape])
        return ITensor._of(name=tensor.name, dtype=_type(tensor), shape=shape)


class ITensor(Fake):
    pass


class OnnxParser(Fake):
    def parse_from_file(self, model):
        import onnx

        network = self._arguments[0]
        try:
            network._session = _session(model)
        except Exception as error:  # noqa: BLE001 (ONNX Runtime's errors share no other base)
            self.num_errors = 1
            self._error = str(error)
            return False
        network._path = model
        graph = onnx.load(model, load_external_data=False).graph
        if graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8:
            readers = {node.op_type for node in graph.node if graph.input[0].name in node.input}
            assert readers == {"Cast"}, "no other layer of TensorRT takes uint8"
        network.num_inputs = len(network._session.get_inputs())
        network.num_outputs = len(network._session.get_outputs())
        return True

    def get_error(self, index):
        return ParserError._of(desc=lambda: self._error)


class ParserError(Fake):
    pass


class IOptimizationProfile(Fake):
    def set_shape(self, input, min, opt, max):
        self._largest = max


class IBuilderConfig(Fake):
    def set_memory_pool_limit(self, pool, pool_size):
        pass

    def add_optimization_profile(self, profile):
        self._profile = profile
        return 0

    def create_timing_cache(self, data):
        return ITimingCache._of(_data=data) if data in (b"", b"timings") else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return True


class ITimingCache(Fake):
    def serialize(self):
        return self._data


class Runtime(Fake):
    def deserialize_cuda_engine(self, data):
        largest, _, path = data.decode().partition(" ")
        if not Path(path).is_file():
            return None
        session = _session(path)
        tensors = {tensor.name: tensor for tensor in session.get_outputs() + session.get_inputs()}
        state = {"_session": session, "_tensors": tensors, "_largest": int(largest)}
        return ICudaEngine._of(num_io_tensors=len(tensors), **state)


class ICudaEngine(Fake):
    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        modes = real().TensorIOMode
        return modes.INPUT if name == self._session.get_inputs()[0].name else modes.OUTPUT

    def get_tensor_dtype(self, name):
        return _type(self._tensors[name])

    def create_execution_context(self):
        return IExecutionContext._of(_engine=self, _addresses={})


class IExecutionContext(Fake):
    def set_input_shape(self, name, shape):
        self._input_name = name
        self._input_shape = shape
        return 1 <= shape[0] <= self._engine._largest

    def get_tensor_shape(self, name):
        return real().Dims([self._input_shape[0], self._engine._tensors[name].shape[1]])

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in self._engine._tensors

    def execute_async_v3(self, stream_handle):
        session = self._engine._session
        data = ctypes.string_at(self._addresses[self._input_name], int(np.prod(self._input_shape)))
        pixels = np.frombuffer(data, np.uint8).reshape(self._input_shape)
        [vectors] = session.run(None, {self._input_name: pixels})
        output = self._addresses[session.get_outputs()[0].name]
        ctypes.memmove(output, vectors.ctypes.data, vectors.nbytes)
        return stream_handle != 0


@cache
def module():
    """Return a stand-in for `import tensorrt`."""
    fake = ModuleType("tensorrt")
    vars(fake).update(vars(real()), Builder=Builder, OnnxParser=OnnxParser, Runtime=Runtime)
    return fake
