"""A call whose texts and options have been validated, and which has yet to run."""

import numpy as np

from tokenport.batch import tensors
from tokenport.batch.inputs import Inputs
from tokenport.batch.prompt import gather_ranges
from tokenport.batch.resolved import ResolvedOptions
from tokenport.batch.slices import EncodeJob, SliceResult
from tokenport.engines.costs import Workload
from tokenport.engines.factory import Engines
from tokenport.engines.host import HostBackend
from tokenport.jit import I64
from tokenport.kernels.buffers import Tokens
from tokenport.kernels.rows import UNLIMITED, Samples
from tokenport.kernels.segment import SPLITS_SPECIAL
from tokenport.results import Batch, Counts

_BYTES_PER_TOKEN = 5


class Call:
    """Texts and options that have been checked, and can be encoded or counted."""

    __slots__ = ("_host", "_router", "inputs", "resolved")

    def __init__(self, engines: Engines, resolved: ResolvedOptions, inputs: Inputs) -> None:
        self._host, self._router = engines.host, engines.router
        self.resolved, self.inputs = resolved, inputs

    def __len__(self) -> int:
        """The number of texts or pairs."""
        return self.inputs.samples.sample_count

    @property
    def size(self) -> int:
        """The bytes of the texts, or their characters if they are strings, with the prompt's."""
        return self.inputs.texts.size + len(self.resolved.prompt) * self.inputs.samples.sample_count

    @property
    def most_tokens(self) -> int:
        """An estimated upper bound of the tokens that `encode` reads or returns, with padding."""
        return tensors.estimate_max_tokens(self.resolved, self.inputs)

    def build_inputs(self) -> Inputs:
        """`inputs` with the prompt. That can multiply their size, so `prepare` does not add it."""
        if not (prompt := self.resolved.prompt):
            return self.inputs
        texts = self.inputs.texts.pack(self._host.threads)
        begins, count = texts.offsets[:-1], self.inputs.samples.second_start or len(self)
        begins = np.append(~begins[:count], begins[count:])
        texts = gather_ranges(texts.data, begins, texts.offsets[1:], prompt)
        return self.inputs._replace(texts=texts)

    def encode(self) -> Batch:
        resolved, inputs, router = self.resolved, self.build_inputs(), self._router
        size = inputs.texts.size
        if resolved.device != "gpu" and (size < router.min_gpu_bytes or router.gpu is None):
            return self._host.encode(resolved, inputs)
        cpu_size = min(size, len(inputs.texts) * resolved.token_limit * _BYTES_PER_TOKEN)
        category = type(inputs.texts), resolved.tensor_names, resolved.skips_row_layout
        workload = Workload(resolved.device, size, cpu_size, (*category, cpu_size < size))
        return router.run(workload, lambda backend: backend.encode(resolved, inputs))

    def count(self) -> Counts:
        resolved, inputs = self.resolved, self.build_inputs()
        flags = resolved.encode_flags & SPLITS_SPECIAL
        job = EncodeJob(inputs.texts, flags, False, UNLIMITED, counts_only=True)

        def count_on(backend: HostBackend) -> tuple[I64, str, Samples]:
            if resolved.prompt and resolved.layout.has_windows:  # Needs the prompt's token counts.
                separated, result = backend.tokenize(resolved, inputs)
                return result.starts, backend.name, separated.samples
            starts, words = backend.engine.encode(job).starts, inputs.word_offsets
            return starts if words is None else starts[words], backend.name, inputs.samples

        workload = Workload(resolved.device, self.size, self.size, (type(inputs.texts),))
        return self.build_counts(*self._router.run(workload, count_on))

    def build_batch(self, tokens: Tokens, starts: I64) -> Batch:
        """The result of `encode`, from the caller's `tokens` and each text's start in them."""
        result, max_bytes = SliceResult(tokens, starts, 0, 0), self._host.max_result_bytes
        return tensors.build_batch(self._host.rows, self.resolved, self.inputs, result, max_bytes)

    def build_counts(self, starts: I64, device: str, samples: Samples | None = None) -> Counts:
        """The result of `count`, from the index of each text's first token."""
        samples, layout, window_counts = samples or self.inputs.samples, self.resolved.layout, None
        first_lengths, second_lengths = tensors.get_sequence_lengths(samples, starts)
        if layout.has_windows:
            window_counts = np.diff(tensors.plan_rows(layout, samples, starts, False)[0].rows)
        counts = first_lengths * layout.first_copies + second_lengths * layout.second_copies
        return Counts(counts + layout.special_count, window_counts, device)
