"""A table of implementations by name, each of which is imported only when it is asked for."""

import importlib.metadata
import pkgutil
from collections.abc import Mapping
from typing import Generic, TypeVar

from pdserve.common.errors import UserError

T = TypeVar("T")


class LazyRegistry(Generic[T]):
    """Holds the implementations of one seam. Installed packages add theirs through an entry point group.

    A built-in name cannot be replaced, so installing a package never changes what an existing name means.
    """

    def __init__(self, *, what: str, entry_point_group: str, built_in: Mapping[str, str]) -> None:
        """`what` names an implementation in errors. The values of `built_in` have the form `module:attribute`."""
        self._what = what
        self._entry_point_group = entry_point_group
        self._built_in = built_in

    def __contains__(self, name: object) -> bool:
        # Listing the entry points reads the metadata of every installed package, so built-in names avoid it.
        return name in self._built_in or name in self._entry_points().names

    def names(self) -> list[str]:
        added = self._entry_points().names - self._built_in.keys()
        return [*self._built_in, *sorted(added)]

    def load(self, name: str) -> T:
        implementation: T = pkgutil.resolve_name(self._built_in[name]) if name in self._built_in else self._added(name)
        return implementation

    def _added(self, name: str) -> T:
        entry_points = self._entry_points().select(name=name)
        targets = sorted({entry_point.value for entry_point in entry_points})
        if not targets:
            raise UserError(f"there is no {self._what} named {name!r}; these exist: {', '.join(self.names())}")
        if len(targets) > 1:
            raise UserError(f"several installed packages add the {self._what} {name!r}: {' and '.join(targets)}")
        try:
            implementation: T = entry_points[name].load()
        except (ImportError, AttributeError) as error:
            raise UserError(f"cannot load the {self._what} {name!r} from {targets[0]}: {error}") from error
        return implementation

    def _entry_points(self) -> importlib.metadata.EntryPoints:
        return importlib.metadata.entry_points(group=self._entry_point_group)
