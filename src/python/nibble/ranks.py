"""Experts across the processes that `mpirun` starts, as in include/nibble/ranks.hpp."""

import os

from nibble import _core
from nibble.runtime import CompiledModel


class Ranks(_core.Ranks):
    """This process's place among the ranks. The first one starts MPI, so every rank must make one."""

    def split_experts(
        self, model: str | os.PathLike[str], device_name: str = "", **options: object
    ) -> CompiledModel | None:
        """Every rank calls it. Rank 0 gets the model, and the others work for it until it is gone and get None."""
        compiled = _core.split_experts(self, model, device_name, options)
        return None if compiled is None else CompiledModel(compiled)

    @staticmethod
    def describe(model: CompiledModel) -> list[_core.RankInfo]:
        """By rank. Empty for a model that is not split."""
        return _core.describe_ranks(model._model)
